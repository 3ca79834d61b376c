/* Growable contiguous memory. A large buffer is a private mapping, so it grows without a copy. */
#pragma once

#include <stddef.h>

#define TG_SMALL_BUFFER_BYTES 65536

/* Zero-initialize it. */
struct tg_byte_buffer {
    char *data; /* may move in tg_byte_buffer_append() */
    size_t length, capacity;
};

/* Returns false if out of memory. */
[[nodiscard]] bool tg_byte_buffer_append(struct tg_byte_buffer *buffer, const void *data, size_t length);

/* Free the memory, and leave the buffer empty. */
void tg_byte_buffer_clear(struct tg_byte_buffer *buffer);
