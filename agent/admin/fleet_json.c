#include "agent/admin/fleet_json.h"

void tg_fleet_write_json(GString *out, const struct tg_fleet *fleet, const char *error)
{
    struct tg_fleet_status status = tg_fleet_status(fleet);

    tg_json_string(out, "host", status.host_name);
    tg_json_string(out, "state", status.drained ? "drained" : status.draining ? "draining" : "active");
    tg_json_bool(out, "connected", status.connected);
    tg_json_bool(out, "overdrawing", status.overdrawing);
    tg_json_message(out, "error", status.error ?: error);
    tg_json_int(out, "unsent", status.unsent_count);
    tg_json_int(out, "lag_ms", status.lag_ms);
    tg_json_int(out, "leases", status.lease_count);
    tg_json_int(out, "waiting", status.waiting_count);
}
