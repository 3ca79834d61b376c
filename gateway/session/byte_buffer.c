#include "gateway/session/byte_buffer.h"

#include <glib.h>
#include <sys/mman.h>

#define MAX_SPARE_BYTES ((size_t)8 * 1024 * 1024)

/* Page faults are half the cost of a large request body, so one mapping is kept for reuse. */
static struct tg_byte_buffer spare;

static bool is_mapped(const struct tg_byte_buffer *buffer)
{
    return buffer->capacity > TG_SMALL_BUFFER_BYTES;
}

/* Move a heap buffer into a mapping, whose capacity may still be too small. */
static bool move_to_mapping(struct tg_byte_buffer *buffer)
{
    struct tg_byte_buffer mapping = spare;

    if (!mapping.data) {
        mapping.capacity = (size_t)2 * TG_SMALL_BUFFER_BYTES;
        mapping.data =
            mmap(NULL, mapping.capacity, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
        if (mapping.data == MAP_FAILED)
            return false;
    }
    spare = (struct tg_byte_buffer){};
    mapping.length = buffer->length;
    if (buffer->length)
        memcpy(mapping.data, buffer->data, buffer->length);
    g_free(buffer->data);
    *buffer = mapping;
    return true;
}

static bool grow_buffer(struct tg_byte_buffer *buffer, size_t min_capacity)
{
    if (min_capacity <= TG_SMALL_BUFFER_BYTES) {
        buffer->capacity = CLAMP(2 * buffer->capacity, min_capacity, TG_SMALL_BUFFER_BYTES);
        buffer->data = g_realloc(buffer->data, buffer->capacity);
        return true;
    }
    if (!is_mapped(buffer) && !move_to_mapping(buffer))
        return false;
    size_t capacity = buffer->capacity;
    while (capacity < min_capacity)
        capacity *= 2;
    char *data = mremap(buffer->data, buffer->capacity, capacity, MREMAP_MAYMOVE);
    if (data == MAP_FAILED)
        return false;
    buffer->data = data;
    buffer->capacity = capacity;
    return true;
}

bool tg_byte_buffer_append(struct tg_byte_buffer *buffer, const void *data, size_t length)
{
    if (length == 0)
        return true;
    if (length > buffer->capacity - buffer->length && !grow_buffer(buffer, buffer->length + length))
        return false;
    memcpy(buffer->data + buffer->length, data, length);
    buffer->length += length;
    return true;
}

void tg_byte_buffer_clear(struct tg_byte_buffer *buffer)
{
    if (!is_mapped(buffer))
        g_free(buffer->data);
    else if (!spare.data && buffer->capacity <= MAX_SPARE_BYTES)
        spare = *buffer;
    else
        munmap(buffer->data, buffer->capacity);
    *buffer = (struct tg_byte_buffer){};
}
