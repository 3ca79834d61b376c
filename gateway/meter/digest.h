/*
 * The request digest that identifies a retry. A collision would let a tenant pay once for two prompts, so the
 * hash is BLAKE2b. That is too slow for a large body: given a secret key, everything after the first 64 KiB
 * is replaced by its Poly1305 tag. Reusing that key is safe only because no tag is ever disclosed.
 */
#pragma once

#include <sodium.h>

#define TG_DIGEST_HEX_SIZE 33 /* 128 bits in hex, and a NUL */
#define TG_DIGEST_HEAD_BYTES 65536

struct tg_digest {
    crypto_generichash_state head;
    crypto_onetimeauth_state tail;
    size_t length, head_limit; /* the first `head_limit` bytes go through BLAKE2b */
};

/* A secret for digests that only this process and its children compare. */
struct tg_digest_secret {
    crypto_aead_aes256gcm_state gmac;
    uint8_t key[crypto_onetimeauth_KEYBYTES];
    bool has_gmac; /* the CPU has the instructions for it */
};

void tg_digest_secret_generate(struct tg_digest_secret *secret);

/* The digest of a whole `body`, with GMAC if the CPU has it. It is unrelated to tg_digest_init_fast()'s. */
void tg_digest_compute(const struct tg_digest_secret *secret, const void *prefix, size_t prefix_length,
                       const void *body, size_t length, char hex[TG_DIGEST_HEX_SIZE]);

/* `key` is 32 bytes in hex; NULL or any other text means no key. `prefix` does not count in the 64 KiB. */
void tg_digest_init(struct tg_digest *digest, const char *key, const void *prefix, size_t prefix_length);

/* The same with Poly1305 for every byte, which is six times faster. */
void tg_digest_init_fast(struct tg_digest *digest, const struct tg_digest_secret *secret, const void *prefix,
                         size_t prefix_length);

void tg_digest_update(struct tg_digest *digest, const void *data, size_t length);
void tg_digest_finish(struct tg_digest *digest, char hex[TG_DIGEST_HEX_SIZE]);
