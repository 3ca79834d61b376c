#include "agent/admission/registry.h"

#include "agent/admission/internal.h"

#include <sodium.h>

static_assert(TG_SECRET_SIZE == crypto_shorthash_siphashx24_KEYBYTES);

struct tg_account *tg_admission_find_account(const struct tg_admission *admission, const char *name)
{
    return name ? g_hash_table_lookup(admission->accounts, name) : NULL;
}

struct tg_model *tg_admission_find_model(const struct tg_admission *admission, const char *name)
{
    return name ? g_hash_table_lookup(admission->models, name) : NULL;
}

struct tg_limiter *tg_admission_get_host_limiter(struct tg_admission *admission)
{
    return &admission->host;
}

struct tg_account *tg_admission_ensure_account(struct tg_admission *admission, const char *name)
{
    struct tg_account *account = tg_admission_find_account(admission, name);

    if (!account) {
        account = tg_account_new(name);
        g_hash_table_insert(admission->accounts, account->name, account);
        g_ptr_array_add(admission->account_list, account);
    }
    return account;
}

const GPtrArray *tg_admission_get_accounts(const struct tg_admission *admission)
{
    return admission->account_list;
}

GPtrArray *tg_admission_copy_accounts(const struct tg_admission *admission)
{
    return g_ptr_array_copy(admission->account_list, NULL, NULL);
}

struct tg_model *tg_admission_resolve_model(const struct tg_admission *admission, const char *name)
{
    const struct tg_policy *policy = admission->policy;
    const struct tg_policy_object *object =
        tg_policy_find_model(policy, name)
            ?: tg_policy_find_model(policy,
                                    tg_object_get(tg_policy_get_host(policy), TG_F_DEFAULT_MODEL)->text);

    return object ? tg_admission_find_model(admission, object->name) : NULL;
}

struct tg_rate_scale tg_admission_get_rate_scale(const struct tg_admission *admission,
                                                 struct tg_account *account, struct tg_now now)
{
    return tg_account_get_rate_scale(account, admission->min_rate_scale, now);
}

struct tg_call_id tg_admission_hash_name(const struct tg_admission *admission, const char *tenant,
                                         enum tg_hash_domain domain, const char *name)
{
    char text[TG_ID_MAX + 2 + TG_KEY_MAX];
    char *end = mempcpy(text, tenant, strnlen(tenant, TG_ID_MAX));
    struct tg_call_id id;

    *end++ = '\0';
    *end++ = domain;
    end = mempcpy(end, name, strnlen(name, TG_KEY_MAX));
    crypto_shorthash_siphashx24((uint8_t *)&id, (uint8_t *)text, end - text, admission->secret);
    return id;
}

int64_t tg_admission_hash_name64(const struct tg_admission *admission, const char *tenant,
                                 enum tg_hash_domain domain, const char *name)
{
    return GUINT64_FROM_LE(tg_admission_hash_name(admission, tenant, domain, name).halves[0]) ?: 1;
}
