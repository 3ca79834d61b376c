#pragma once

#include "agent/fleet/fleet.h"

/* Append the members that describe this host's fleet membership. `error` is shown unless it has its own. */
void tg_fleet_write_json(GString *out, const struct tg_fleet *fleet, const char *error);
