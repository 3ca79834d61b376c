#include "gateway/meter/digest.h"

#include <glib.h>

#define DIGEST_BYTES (TG_DIGEST_HEX_SIZE / 2)

void tg_digest_init(struct tg_digest *digest, const char *key, const void *prefix, size_t prefix_length)
{
    uint8_t bytes[crypto_onetimeauth_KEYBYTES];
    bool keyed = key && strlen(key) == 2 * sizeof(bytes) &&
                 sodium_hex2bin(bytes, sizeof(bytes), key, strlen(key), NULL, NULL, NULL) == 0;

    if (keyed)
        crypto_onetimeauth_init(&digest->tail, bytes);
    digest->length = 0;
    digest->head_limit = keyed ? TG_DIGEST_HEAD_BYTES : SIZE_MAX;
    crypto_generichash_init(&digest->head, NULL, 0, DIGEST_BYTES);
    crypto_generichash_update(&digest->head, prefix, prefix_length);
}

void tg_digest_init_fast(struct tg_digest *digest, const struct tg_digest_secret *secret, const void *prefix,
                         size_t prefix_length)
{
    crypto_onetimeauth_init(&digest->tail, secret->key);
    crypto_onetimeauth_update(&digest->tail, (const uint8_t *)&prefix_length, sizeof(prefix_length));
    crypto_onetimeauth_update(&digest->tail, prefix, prefix_length);
    digest->length = digest->head_limit = 0;
}

void tg_digest_update(struct tg_digest *digest, const void *data, size_t length)
{
    size_t head_length = MIN(length, digest->head_limit - MIN(digest->length, digest->head_limit));

    if (head_length > 0)
        crypto_generichash_update(&digest->head, data, head_length);
    if (head_length < length)
        crypto_onetimeauth_update(&digest->tail, (const uint8_t *)data + head_length, length - head_length);
    digest->length += length;
}

void tg_digest_finish(struct tg_digest *digest, char hex[TG_DIGEST_HEX_SIZE])
{
    uint8_t tag[crypto_onetimeauth_BYTES], bytes[DIGEST_BYTES];

    if (digest->head_limit == 0) {
        /* SipHash, keyed by the tag, hides it at a tenth of BLAKE2b's cost. */
        crypto_onetimeauth_final(&digest->tail, tag);
        crypto_shorthash_siphashx24(bytes, (const uint8_t *)"", 0, tag);
    } else {
        if (digest->length > digest->head_limit) {
            crypto_onetimeauth_final(&digest->tail, tag);
            crypto_generichash_update(&digest->head, tag, sizeof(tag));
        }
        crypto_generichash_final(&digest->head, bytes, sizeof(bytes));
    }
    sodium_bin2hex(hex, TG_DIGEST_HEX_SIZE, bytes, sizeof(bytes));
}

void tg_digest_secret_generate(struct tg_digest_secret *secret)
{
    uint8_t gmac_key[crypto_aead_aes256gcm_KEYBYTES];

    crypto_onetimeauth_keygen(secret->key);
    randombytes_buf(gmac_key, sizeof(gmac_key));
    secret->has_gmac =
        crypto_aead_aes256gcm_is_available() && crypto_aead_aes256gcm_beforenm(&secret->gmac, gmac_key) == 0;
}

void tg_digest_compute(const struct tg_digest_secret *secret, const void *prefix, size_t prefix_length,
                       const void *body, size_t length, char hex[TG_DIGEST_HEX_SIZE])
{
    static const uint8_t nonce[crypto_aead_aes256gcm_NPUBBYTES];
    uint8_t tag[crypto_aead_aes256gcm_ABYTES], bytes[DIGEST_BYTES];

    /* As with Poly1305, the fixed nonce is safe only because the tag is never disclosed. */
    if (secret->has_gmac)
        crypto_aead_aes256gcm_encrypt_detached_afternm(bytes, tag, NULL, nonce, 0, body, length, NULL, nonce,
                                                       &secret->gmac);
    else
        crypto_onetimeauth(tag, body, length, secret->key);
    crypto_shorthash_siphashx24(bytes, prefix, prefix_length, tag);
    sodium_bin2hex(hex, TG_DIGEST_HEX_SIZE, bytes, sizeof(bytes));
}
