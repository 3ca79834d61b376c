#include "agent/fleet/heartbeat.h"

#include "lib/storage/postgres/schema.h"

#include <errno.h>

/* The JSON names in this file are those of the SQL types in lib/storage/postgres/schema/1-leases.sql. */
static const char *const kind_names[TG_LEASE_REQUEST_KIND_COUNT] = {"look", "running", "past"};
static const char *const resource_names[TG_RESOURCE_COUNT] = {"quota", "flight", "requests", "tokens"};

/* tg_json_double() has too little precision for a bucket's level. */
static void write_double(GString *out, const char *key, double value)
{
    char text[G_ASCII_DTOSTR_BUF_SIZE];

    tg_json_raw(out, key, g_ascii_dtostr(text, sizeof(text), value));
}

static void write_resource(GString *out, const struct tg_lease_request *request, int resource)
{
    const struct tg_lease_demand *demand = &request->demands[resource];

    tg_json_open(out, resource_names[resource], '{');
    if (resource < TG_COUNTED_RESOURCE_COUNT) {
        tg_json_limit(out, "cap", request->counts[resource].limit);
        tg_json_int(out, "used", request->counts[resource].used);
        tg_json_int(out, "have", request->counts[resource].leased);
    } else {
        const struct tg_rate_request *rate = &request->rates[resource - TG_COUNTED_RESOURCE_COUNT];

        tg_json_limit(out, "burst", rate->burst);
        write_double(out, "rate", rate->rate);
        write_double(out, "demand", rate->demand);
        tg_json_int(out, "taken", rate->taken);
        write_double(out, "owed", rate->unrefilled);
        tg_json_int(out, "held", rate->held);
        tg_json_int(out, "usual", rate->call_size);
        tg_json_bool(out, "pressed", rate->recently_limited);
    }
    tg_json_int(out, "first", demand->minimum);
    tg_json_int(out, "need", demand->required);
    tg_json_int(out, "want", demand->prefetch);
    tg_json_close(out, '}');
}

static void write_request(GString *out, const struct tg_lease_request *request)
{
    tg_json_open(out, NULL, '{');
    tg_json_string(out, "tenant", request->account->name);
    tg_json_string(out, "kind", kind_names[request->kind]);
    tg_json_bool(out, "idle", request->idle);
    tg_json_int(out, "at", request->at);
    tg_json_int(out, "period_start", request->start);
    tg_json_int(out, "period_end", request->end);
    tg_json_int(out, "unit_ms", request->unit_ms);
    tg_json_int(out, "spent", request->spent);
    for (int i = 0; request->lease && i < TG_RESOURCE_COUNT; i++)
        write_resource(out, request, i);
    tg_json_close(out, '}');
}

static void write_report(GString *out, const struct tg_heartbeat *heartbeat)
{
    tg_json_open(out, NULL, '{');
    tg_json_int(out, "turn", heartbeat->sequence);
    tg_json_int(out, "at", heartbeat->at);
    tg_json_limit(out, "lag_ms", heartbeat->lag_ms);
    tg_json_int(out, "unsent", heartbeat->unsent_count);
    tg_json_int(out, "policy_version", heartbeat->policy_version);
    tg_json_message(out, "trouble", *heartbeat->last_error.text ? heartbeat->last_error.text : NULL);
    tg_json_bool(out, "drained", heartbeat->drained);
    tg_json_close(out, '}');
}

static double read_double(json_object *json, const char *key)
{
    return json_object_get_double(json_object_object_get(json, key));
}

static void read_reply(json_object *json, struct tg_lease_reply *reply)
{
    *reply = (struct tg_lease_reply){
        .start = tg_json_get_int(json, "period_start"),
        .end = tg_json_get_int(json, "period_end"),
        .remote = {tg_json_get_int(json, "used"), tg_json_get_int(json, "granted"),
                   tg_json_get_int(json, "held"), tg_json_get_int(json, "unreported")},
        .unmet = tg_json_get_int(json, "unmet"),
        .contended = tg_json_get_int(json, "crowded"),
        .closed = tg_json_get_int(json, "closed"),
    };
    for (int count = 0; count < TG_COUNTED_RESOURCE_COUNT; count++)
        reply->counts[count] = tg_json_get_int(json, resource_names[count]);
    for (int rate = 0; rate < TG_RATE_RESOURCE_COUNT; rate++) {
        json_object *rate_json =
            json_object_object_get(json, resource_names[TG_COUNTED_RESOURCE_COUNT + rate]);

        reply->rates[rate] = (struct tg_rate_reply){
            .share = read_double(rate_json, "share"),
            .credit = read_double(rate_json, "credit"),
            .prepaid = tg_json_get_int(rate_json, "paid"),
            .level = read_double(rate_json, "level"),
            .unreported = read_double(rate_json, "doubt"),
        };
    }
}

int tg_heartbeat_send(struct tg_pg *pg, struct tg_heartbeat *heartbeat, struct tg_error *err)
{
    g_autoptr(GString) report = g_string_new(NULL), requests = g_string_new("[");

    write_report(report, heartbeat);
    for (int i = 0; i < heartbeat->request_count; i++)
        write_request(requests, &heartbeat->requests[i]);
    tg_json_close(requests, ']');

    g_autoptr(PGresult) row =
        tg_pg_query(pg,
                    "SELECT oldest_version, policy_version, key_revision, hosts, recalled, grants, docket"
                    " FROM tollgate.exchange($1, $2, $3, nullif($4::bigint, 0))",
                    "itti", heartbeat->host_id, report->str, requests->str, heartbeat->simulated_at);
    g_autoptr(json_object) replies = json_tokener_parse(tg_pg_get_text(row, 0, 5) ?: "");

    tg_pg_check_schema_version(pg, tg_pg_get_int(row, 0, 0));
    if (!json_object_is_type(replies, json_type_array) ||
        json_object_array_length(replies) != (size_t)heartbeat->request_count)
        tg_pg_fail(pg, -EIO, "PostgreSQL did not return one reply for each lease request");

    int status = tg_pg_check(pg, err);

    if (status)
        return status;
    for (int i = 0; i < heartbeat->request_count; i++)
        read_reply(json_object_array_get_idx(replies, i), &heartbeat->replies[i]);
    heartbeat->config_version =
        (struct tg_config_version){tg_pg_get_int(row, 0, 1), tg_pg_get_int(row, 0, 2)};
    heartbeat->host_count = tg_pg_get_int(row, 0, 3);
    heartbeat->compensation_version = tg_pg_get_int(row, 0, 6);
    heartbeat->recalled = json_tokener_parse(tg_pg_get_text(row, 0, 4));
    return 0;
}

void tg_heartbeat_collect(struct tg_heartbeat *heartbeat, struct tg_admission *admission, struct tg_now now)
{
    heartbeat->at = now.wall_ms;
    heartbeat->request_count = 0;
    while (heartbeat->request_count < TG_HEARTBEAT_REQUESTS_MAX &&
           tg_leases_take_request(admission, now, &heartbeat->requests[heartbeat->request_count]))
        heartbeat->request_count++;
}

void tg_heartbeat_finish(struct tg_heartbeat *heartbeat, bool succeeded, struct tg_admission *admission,
                         struct tg_now now)
{
    g_autoptr(json_object) recalled = g_steal_pointer(&heartbeat->recalled);

    for (int i = 0; i < heartbeat->request_count; i++)
        if (succeeded)
            tg_leases_apply_reply(admission, &heartbeat->requests[i], &heartbeat->replies[i], now);
        else
            tg_leases_abort_request(admission, &heartbeat->requests[i], now);
    for (size_t i = 0; recalled && i < json_object_array_length(recalled); i++)
        tg_leases_renew_tenant(admission, json_object_get_string(json_object_array_get_idx(recalled, i)),
                               now);
    heartbeat->request_count = 0;
}
