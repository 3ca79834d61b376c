#include "agent/admission/digest_key.h"

#include "agent/admission/registry.h"

#include <sodium.h>

const char *tg_admission_get_digest_key(const struct tg_admission *admission, const char *tenant)
{
    const struct tg_call_id key[] = {tg_admission_hash_name(admission, tenant, TG_HASH_DIGEST_KEY, "0"),
                                     tg_admission_hash_name(admission, tenant, TG_HASH_DIGEST_KEY, "1")};
    static char text[2 * sizeof(key) + 1];

    return sodium_bin2hex(text, sizeof(text), (const uint8_t *)key, sizeof(key));
}
