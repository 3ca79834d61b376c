#include "gateway/nginx/headers.h"

#include "gateway/meter/allow_list.h"
#include "gateway/nginx/client_address.h"

#define FOR_EACH_HEADER(r, h)                                                                                \
    for (ngx_list_part_t *part = &(r)->headers_in.headers.part; part; part = part->next)                     \
        for (ngx_table_elt_t * (h) = part->elts; (h) < (ngx_table_elt_t *)part->elts + part->nelts; (h)++)

struct tg_hidden_header {
    ngx_table_elt_t *entry, original;
    struct tg_hidden_header *next;
};

static enum tg_header classify_header(const ngx_table_elt_t *h)
{
    return tg_header_classify((char *)h->lowcase_key, h->key.len);
}

static const char *copy_string(ngx_pool_t *pool, const void *data, size_t length)
{
    char *text = ngx_pnalloc(pool, length + 1);

    if (text)
        *(char *)mempcpy(text, data, length) = '\0';
    return text;
}

ngx_int_t tg_headers_read(ngx_http_request_t *r, struct tg_request_head *head)
{
    head->path = (char *)r->uri.data;
    head->path_length = r->uri.len;
    head->content_length = r->headers_in.chunked ? TG_UNSET : MAX(r->headers_in.content_length_n, 0);
    FOR_EACH_HEADER(r, h)
    {
        enum tg_header header = classify_header(h);
        if (header == TG_HEADER_OTHER || h->value.len == 0)
            continue;
        head->headers[header] = copy_string(r->pool, h->value.data, h->value.len);
        if (!head->headers[header])
            return NGX_ERROR;
    }
    tg_client_address_read(r, head);
    return NGX_OK;
}

void tg_headers_restore_key(ngx_http_request_t *r, const struct tg_hidden_header *hidden)
{
    for (; hidden; hidden = hidden->next) {
        *hidden->entry = hidden->original;
        if (classify_header(hidden->entry) == TG_HEADER_AUTHORIZATION)
            r->headers_in.authorization = hidden->entry;
    }
}

/* nginx cannot remove a header from its list, but it never forwards one that is named "te". */
static void hide_header(ngx_table_elt_t *h)
{
    static u_char name[] = "te";

    h->key.data = h->lowcase_key = name;
    h->key.len = sizeof(name) - 1;
    h->hash = ngx_hash_key(name, h->key.len);
    ngx_str_set(&h->value, "");
}

void tg_headers_hide_key(ngx_http_request_t *r, struct tg_hidden_header **hidden)
{
    FOR_EACH_HEADER(r, h)
    {
        enum tg_header header = classify_header(h);
        if (header != TG_HEADER_AUTHORIZATION && header != TG_HEADER_API_KEY)
            continue;
        struct tg_hidden_header *saved = hidden ? ngx_palloc(r->pool, sizeof(*saved)) : NULL;
        if (saved) {
            *saved = (struct tg_hidden_header){h, *h, *hidden};
            *hidden = saved;
        }
        hide_header(h);
    }
    r->headers_in.authorization = NULL;
}

void tg_headers_remove_disallowed(ngx_http_request_t *r, const char *const *pass_headers,
                                  struct tg_change_list *changes)
{
    FOR_EACH_HEADER(r, h)
    {
        if (tg_is_header_allowed((char *)h->lowcase_key, h->key.len, pass_headers))
            continue;
        tg_change_list_add(changes, (char *)h->lowcase_key, h->key.len);
        hide_header(h);
    }
}

void tg_headers_force_plain_json(ngx_http_request_t *r)
{
    FOR_EACH_HEADER(r, h)
    {
        enum tg_header header = classify_header(h);
        if (header == TG_HEADER_ACCEPT_ENCODING) {
            ngx_str_set(&h->value, "identity");
        } else if (header == TG_HEADER_CONTENT_TYPE) {
            ngx_str_set(&h->value, "application/json");
        }
    }
}
