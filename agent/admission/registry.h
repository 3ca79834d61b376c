/* Lookup of accounts and models, and the keyed hashes that identify calls, budgets and retry groups. */
#pragma once

#include "agent/admission/dedup_cache.h"
#include "agent/admission/model.h"
#include "agent/admission/quota/account.h"
#include "lib/policy/policy.h"

struct tg_admission;

/* NULL if `name` is NULL or never existed. The pointers stay valid until admission is freed. */
struct tg_account *tg_admission_find_account(const struct tg_admission *admission, const char *name);
struct tg_model *tg_admission_find_model(const struct tg_admission *admission, const char *name);
struct tg_limiter *tg_admission_get_host_limiter(struct tg_admission *admission);

/* Find the account `name`, or create it. */
struct tg_account *tg_admission_ensure_account(struct tg_admission *admission, const char *name);

/* All accounts, those of removed tenants too. The array is append-only, so an index stays valid. */
const GPtrArray *tg_admission_get_accounts(const struct tg_admission *admission);

/* A shallow copy of that array, which the caller owns. */
GPtrArray *tg_admission_copy_accounts(const struct tg_admission *admission);

/* The model with the name or alias `name` (which may be NULL), else the default model, else NULL. */
struct tg_model *tg_admission_resolve_model(const struct tg_admission *admission, const char *name);

struct tg_rate_scale tg_admission_get_rate_scale(const struct tg_admission *admission,
                                                 struct tg_account *account, struct tg_now now);

/* Separates the kinds of name in a hash. The ledger stores such hashes, so the values must not change. */
enum tg_hash_domain : char {
    TG_HASH_CALL = 'c',
    TG_HASH_SESSION = 's',
    TG_HASH_TASK = 't',
    TG_HASH_IDEMPOTENCY_KEY = 'k',
    TG_HASH_DIGEST = 'd',
    TG_HASH_DIGEST_KEY = 'K',
};

/* SipHash of `name` within `tenant`, in 128 or 64 bits. The 64-bit hash is never 0. */
struct tg_call_id tg_admission_hash_name(const struct tg_admission *admission, const char *tenant,
                                         enum tg_hash_domain domain, const char *name);
int64_t tg_admission_hash_name64(const struct tg_admission *admission, const char *tenant,
                                 enum tg_hash_domain domain, const char *name);
