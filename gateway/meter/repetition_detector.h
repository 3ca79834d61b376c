/* Detects generated text that repeats verbatim. Tables, code and JSON repeat legitimately, and are exempt. */
#pragma once

#include <stddef.h>

#define TG_REPETITION_MAX_PERIOD 1024 /* bytes */
#define TG_REPETITION_MIN_BYTES 1024
#define TG_REPETITION_MIN_REPEATS 6
#define TG_REPETITION_STRIDE 256 /* bytes between checks */

/* Zero-initialize it. */
struct tg_repetition_detector {
    bool detected;
    bool has_text, is_json, in_code_fence;
    unsigned backtick_count;
    size_t period, run_bytes; /* the last `run_bytes` repeat every `period` bytes */
    size_t length;
    char window[2 * TG_REPETITION_MAX_PERIOD];
};

/* Add generated `text`, escaped as in a JSON string. Sets detector->detected. */
void tg_repetition_detector_feed(struct tg_repetition_detector *detector, const char *text, size_t length);
