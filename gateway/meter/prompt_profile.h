/*
 * What the token estimator needs of a prompt's text, without the text: how densely it tokenizes, and hashes
 * of its prefixes. The hashes are keyed for this process, so a client cannot forge a common prefix.
 */
#pragma once

#include <stddef.h>
#include <stdint.h>

#define TG_PROFILE_CHECKPOINTS 128
#define TG_PROFILE_MAX_BYTES (8 << 20) /* text beyond this is not examined, and never matches */

/* Zero-initialise it. The preamble is what precedes the conversation in a template: tools and instructions.
 */
struct tg_prompt_profile {
    uint32_t preamble_bytes, conversation_bytes;
    uint32_t dense_bytes; /* sampled from both: digits, non-ASCII, and case changes as in base64 */
    uint8_t interval_shift, checkpoint_count;
    uint64_t preamble_hash, conversation_hash;
    uint16_t
        checkpoints[TG_PROFILE_CHECKPOINTS]; /* conversation_hash after every 256 << interval_shift bytes */
};

/* Add one complete string of the request: still escaped, and without its quotes. */
void tg_prompt_profile_add(struct tg_prompt_profile *profile, const char *text, size_t length,
                           bool is_conversation);

static inline size_t tg_prompt_profile_get_bytes(const struct tg_prompt_profile *profile)
{
    return (size_t)profile->preamble_bytes + profile->conversation_bytes;
}

/* The length in bytes of the common prefix of two prompts, to within 1% of the longer one or 256 bytes. */
size_t tg_prompt_profile_match(const struct tg_prompt_profile *a, const struct tg_prompt_profile *b);
