/*
 * Decides whether a server was hung when a client aborts a call that has no output. A tenant can silence a
 * server by itself, with calls that are not streamed. So the only evidence is a witness: an earlier stream of
 * another tenant that is also getting nothing.
 */
#pragma once

#include <stddef.h>
#include <stdint.h>

#define TG_STALL_MIN_MS 5000 /* a shorter wait is no evidence */

struct tg_stall_witness {
    uint64_t tenant_hash;
    int64_t started_at_ms, waiting_at_ms; /* its admission, and when it was last seen without output */
};

struct tg_server_activity {
    int64_t output_at_ms;                 /* when the server last sent part of any response */
    struct tg_stall_witness witnesses[2]; /* the oldest waiting streams of two tenants */
};

/* Zero-initialize it. Servers whose addresses collide share an entry. */
struct tg_stall_detector {
    struct tg_server_activity servers[1024];
};

struct tg_server_activity *tg_stall_detector_find_server(struct tg_stall_detector *detector,
                                                         const void *address, size_t length);

/* A stream of `tenant` that was admitted at `started_at_ms` still has no output. */
void tg_server_record_waiting(struct tg_server_activity *server, const char *tenant, int64_t started_at_ms,
                              int64_t now_ms);

/* Whether the server has been hung for a call of `tenant` that was admitted at `started_at_ms`. */
bool tg_server_is_hung(const struct tg_server_activity *server, const char *tenant, int64_t started_at_ms,
                       int64_t now_ms);
