#include "gateway/session/stall_detector.h"

#include <glib.h>
#include <sodium.h>

static uint64_t hash_bytes(const void *data, size_t length)
{
    static const uint8_t key[crypto_shorthash_KEYBYTES];
    uint64_t hash;

    crypto_shorthash((uint8_t *)&hash, data, length, key);
    return hash;
}

struct tg_server_activity *tg_stall_detector_find_server(struct tg_stall_detector *detector,
                                                         const void *address, size_t length)
{
    return &detector->servers[hash_bytes(address, length) % G_N_ELEMENTS(detector->servers)];
}

static bool is_current(const struct tg_stall_witness *witness, int64_t now_ms)
{
    return witness->waiting_at_ms && now_ms - witness->waiting_at_ms < TG_STALL_MIN_MS;
}

/* The start time of a witness, or INT64_MAX if it has expired. */
static int64_t get_start_ms(const struct tg_stall_witness *witness, int64_t now_ms)
{
    return is_current(witness, now_ms) ? witness->started_at_ms : INT64_MAX;
}

void tg_server_record_waiting(struct tg_server_activity *server, const char *tenant, int64_t started_at_ms,
                              int64_t now_ms)
{
    struct tg_stall_witness *first = &server->witnesses[0], *second = &server->witnesses[1];
    uint64_t tenant_hash = hash_bytes(tenant, strlen(tenant));
    struct tg_stall_witness *slot =
        get_start_ms(first, now_ms) >= get_start_ms(second, now_ms) ? first : second;

    if (first->tenant_hash == tenant_hash || second->tenant_hash == tenant_hash)
        slot = first->tenant_hash == tenant_hash ? first : second;
    if (started_at_ms <= get_start_ms(slot, now_ms))
        *slot = (struct tg_stall_witness){tenant_hash, started_at_ms, now_ms};
}

bool tg_server_is_hung(const struct tg_server_activity *server, const char *tenant, int64_t started_at_ms,
                       int64_t now_ms)
{
    if (now_ms - started_at_ms < TG_STALL_MIN_MS || server->output_at_ms > started_at_ms)
        return false;
    for (size_t i = 0; i < G_N_ELEMENTS(server->witnesses); i++)
        if (get_start_ms(&server->witnesses[i], now_ms) <= started_at_ms &&
            server->witnesses[i].tenant_hash != hash_bytes(tenant, strlen(tenant)))
            return true;
    return false;
}
