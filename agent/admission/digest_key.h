/* The secret key with which a gateway hashes a tenant's requests. */
#pragma once

struct tg_admission;

/* 32 bytes in hex, derived from admission's secret. The static buffer is overwritten by the next call. */
const char *tg_admission_get_digest_key(const struct tg_admission *admission, const char *tenant);
