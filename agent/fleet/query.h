/* One-off asynchronous queries of the fleet's database, each with a JSON result. */
#pragma once

#include "lib/json/writer.h"

#define TG_LISTED_LEASES_MAX 10000

struct tg_pg_worker;

enum tg_fleet_query_kind {
    TG_FLEET_QUERY_MEMBERS,   /* () -> the hosts */
    TG_FLEET_QUERY_LEASES,    /* (host or NULL, tenant or NULL) -> the largest leases */
    TG_FLEET_QUERY_WRITE_OFF, /* (host) -> what was released */
    TG_FLEET_QUERY_CLAIM,     /* (key, value) -> the first claim of the key */
    TG_FLEET_QUERY_PERIODS, /* (tenant, "") or (NULL, the previous page's last tenant) -> a page of periods */
    TG_FLEET_QUERY_COUNT,
};

/* Runs on the event loop. `result` is borrowed, and is valid only if `error` is NULL. */
typedef void tg_fleet_query_fn(void *context, json_object *result, const char *error);

/* Queue a query behind the jobs of `worker`. The parameters `first` and `second` are copied. */
void tg_fleet_query_submit(struct tg_pg_worker *worker, int64_t host_id, enum tg_fleet_query_kind kind,
                           const char *first, const char *second, tg_fleet_query_fn *done, void *context);
