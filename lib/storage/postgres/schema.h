/* The fleet's schema, and its migrations. */
#pragma once

#include "lib/storage/postgres/connection.h"

#define TG_PG_SCHEMA_VERSION 2

/* A connection that creates or migrates the schema when it connects, and fails if that is incompatible. */
struct tg_pg *tg_pg_new(const char *uri, int timeout_ms);

/* Fail `pg` if this build's schema version is below the fleet's `oldest_version`. */
void tg_pg_check_schema_version(struct tg_pg *pg, int64_t oldest_version);
