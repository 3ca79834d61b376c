#include "gateway/session/stored_response.h"

#include "include/tollgate/protocol.h"

#include <errno.h>
#define ZLIB_CONST
#include <zlib.h>

/* Consecutive events are similar, so a 2 kB window is enough, and the compressor takes about 20 kB. */
#define WINDOW_BITS 11
#define MEMORY_LEVEL 3
#define MAX_COMPRESSED_BYTES (TG_RESULT_MAX / 4 * 3)

struct tg_stored_response {
    z_stream stream;
    GString *compressed;
};

struct tg_stored_response *tg_stored_response_new(void)
{
    g_autofree struct tg_stored_response *response = g_new0(struct tg_stored_response, 1);

    if (deflateInit2(&response->stream, Z_BEST_SPEED, Z_DEFLATED, WINDOW_BITS, MEMORY_LEVEL,
                     Z_DEFAULT_STRATEGY) != Z_OK)
        return NULL;
    response->compressed = g_string_new(NULL);
    return g_steal_pointer(&response);
}

void tg_stored_response_free(struct tg_stored_response *response)
{
    deflateEnd(&response->stream);
    g_string_free(response->compressed, TRUE);
    g_free(response);
}

/* Run `step` (deflate or inflate) until it has no more output. Z_MEM_ERROR if `out` exceeds `limit` bytes. */
static int run_zlib(int (*step)(z_stream *, int), z_stream *stream, int flush, GString *out, size_t limit)
{
    Bytef chunk[16384];
    int status;

    do {
        stream->next_out = chunk;
        stream->avail_out = sizeof(chunk);
        status = step(stream, flush);
        g_string_append_len(out, (char *)chunk, sizeof(chunk) - stream->avail_out);
    } while (status == Z_OK && stream->avail_out == 0 && out->len <= limit);
    stream->next_out = NULL;
    return out->len <= limit ? status : Z_MEM_ERROR;
}

int tg_stored_response_append(struct tg_stored_response *response, const void *data, size_t length)
{
    z_stream *stream = &response->stream;

    if (length > TG_STORED_RESPONSE_MAX_BYTES - stream->total_in)
        return -E2BIG;
    stream->next_in = data;
    stream->avail_in = length;
    if (run_zlib(deflate, stream, Z_NO_FLUSH, response->compressed, MAX_COMPRESSED_BYTES) == Z_MEM_ERROR)
        return -E2BIG;
    return 0;
}

char *tg_stored_response_encode(struct tg_stored_response *response)
{
    GString *compressed = response->compressed;

    if (run_zlib(deflate, &response->stream, Z_FINISH, compressed, MAX_COMPRESSED_BYTES) != Z_STREAM_END)
        return NULL;
    return g_base64_encode((guchar *)compressed->str, compressed->len);
}

GString *tg_stored_response_decode(const char *text)
{
    gsize length;
    g_autofree guchar *compressed = g_base64_decode(text, &length);
    z_stream stream = {.next_in = compressed, .avail_in = length};

    if (inflateInit(&stream) != Z_OK)
        return NULL;
    g_autoptr(GString) bytes = g_string_new(NULL);
    int status = run_zlib(inflate, &stream, Z_NO_FLUSH, bytes, TG_STORED_RESPONSE_MAX_BYTES);
    inflateEnd(&stream);
    return status == Z_STREAM_END ? g_steal_pointer(&bytes) : NULL;
}
