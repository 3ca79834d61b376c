#include "gateway/meter/prompt_profile.h"

#include <glib.h>
#include <sodium.h>
#include <string.h>

#define CHUNK_BYTES 256
#define STRIDE_BYTES 32 /* hashed in one step, and sampled from each chunk */

static uint64_t hash_key[STRIDE_BYTES / sizeof(uint64_t)];

static uint64_t mix(uint64_t a, uint64_t b)
{
    unsigned __int128 product = (unsigned __int128)a * b;

    return (uint64_t)product ^ (uint64_t)(product >> 64);
}

[[gnu::always_inline]] static inline uint64_t hash_stride(uint64_t hash, const void *stride)
{
    uint64_t words[G_N_ELEMENTS(hash_key)];

    memcpy(words, stride, sizeof(words));
    return mix(words[0] ^ hash_key[0], words[1] ^ hash_key[1] ^ hash) +
           mix(words[2] ^ hash_key[2], words[3] ^ hash_key[3] ^ hash);
}

static uint64_t hash_chunk(uint64_t hash, const char *text, size_t length)
{
    char tail[STRIDE_BYTES] = {};

    for (; length >= STRIDE_BYTES; text += STRIDE_BYTES, length -= STRIDE_BYTES)
        hash = hash_stride(hash, text);
    if (!length)
        return hash;
    memcpy(tail, text, length);
    return hash_stride(hash, tail);
}

/* Extrapolates from one stride of the chunk, whose position varies with `offset`. */
static size_t count_dense_bytes(const char *text, size_t length, size_t offset)
{
    size_t sample_length = MIN(length, STRIDE_BYTES);
    uint8_t sample[1 + STRIDE_BYTES] = {}; /* padded, so that the loop has no branch and is vectorized */
    uint8_t count = 0;

    if (length == CHUNK_BYTES)
        memcpy(sample + 1, text + offset / CHUNK_BYTES * 3 * STRIDE_BYTES % CHUNK_BYTES, STRIDE_BYTES);
    else
        memcpy(sample + 1, text, sample_length);
    for (size_t i = 0; i < STRIDE_BYTES; i++) {
        uint8_t previous = sample[i], byte = sample[i + 1];
        uint8_t is_case_change = ((uint8_t)(byte - 'A') < 26) & ((uint8_t)(previous - 'a') < 26);

        count += ((uint8_t)(byte - '0') < 10) | (byte >= 0x80) | is_case_change;
    }
    return length == sample_length ? count : count * length / STRIDE_BYTES;
}

static size_t get_interval(unsigned shift)
{
    return (size_t)CHUNK_BYTES << shift;
}

/* When the array is full, keep every second checkpoint and double the interval. */
static void add_checkpoint_if_due(struct tg_prompt_profile *profile)
{
    if (profile->conversation_bytes < (profile->checkpoint_count + 1) * get_interval(profile->interval_shift))
        return;
    profile->checkpoints[profile->checkpoint_count++] = (uint16_t)profile->conversation_hash;
    if (profile->checkpoint_count < TG_PROFILE_CHECKPOINTS)
        return;
    profile->checkpoint_count /= 2;
    profile->interval_shift++;
    for (int i = 0; i < profile->checkpoint_count; i++)
        profile->checkpoints[i] = profile->checkpoints[2 * i + 1];
}

void tg_prompt_profile_add(struct tg_prompt_profile *profile, const char *text, size_t length,
                           bool is_conversation)
{
    if (!hash_key[0])
        randombytes_buf(hash_key, sizeof(hash_key));
    length = MIN(length, TG_PROFILE_MAX_BYTES - tg_prompt_profile_get_bytes(profile));
    for (size_t offset = 0; offset < length; offset += CHUNK_BYTES) {
        size_t chunk_length = MIN(length - offset, CHUNK_BYTES);

        profile->dense_bytes += count_dense_bytes(text + offset, chunk_length, offset);
        if (is_conversation) {
            profile->conversation_hash = hash_chunk(profile->conversation_hash, text + offset, chunk_length);
            profile->conversation_bytes += chunk_length;
            add_checkpoint_if_due(profile);
        } else {
            profile->preamble_hash = hash_chunk(profile->preamble_hash, text + offset, chunk_length);
            profile->preamble_bytes += chunk_length;
        }
    }
}

/* The checkpoint of `profile` after `count` intervals of 256 << `shift` bytes, or -1 if it is shorter. */
static int get_checkpoint(const struct tg_prompt_profile *profile, size_t count, unsigned shift)
{
    size_t own_count = count << (shift - profile->interval_shift);

    return own_count <= profile->checkpoint_count ? profile->checkpoints[own_count - 1] : -1;
}

size_t tg_prompt_profile_match(const struct tg_prompt_profile *a, const struct tg_prompt_profile *b)
{
    unsigned shift = MAX(a->interval_shift, b->interval_shift);
    size_t count = 0;

    if (a->preamble_hash != b->preamble_hash)
        return 0;
    if (a->conversation_hash == b->conversation_hash)
        return tg_prompt_profile_get_bytes(a);
    while (get_checkpoint(a, count + 1, shift) >= 0 &&
           get_checkpoint(a, count + 1, shift) == get_checkpoint(b, count + 1, shift))
        count++;

    /* The prompts diverge somewhere in the next interval, so assume its middle. */
    size_t matched = count ? count * get_interval(shift) + get_interval(shift) / 2 : 0;

    return a->preamble_bytes + MIN(matched, MIN(a->conversation_bytes, b->conversation_bytes));
}
