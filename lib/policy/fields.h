/* The table of policy fields. YAML, key=value, the admin protocol, validation and help are all driven by it.
 */
#pragma once

#include "include/tollgate/mode.h"
#include "lib/base/error.h"

#include <stdint.h>

#define TG_NAME_MAX 63      /* bytes in the name of a tenant or a plan */
#define TG_VALUE_MAX 262144 /* bytes in a field's text */
#define TG_DEFAULT_TENANT "default"

/* Policy files are exported in this order. */
enum tg_object_kind {
    TG_HOST,
    TG_PLAN,
    TG_TENANT,
    TG_MODEL,
    TG_TYPE,
    TG_KIND_COUNT,
};
extern const char *const tg_kind_names[TG_KIND_COUNT];    /* "tenant" */
extern const char *const tg_section_names[TG_KIND_COUNT]; /* "tenants" */

extern const char *const tg_mode_names[TG_MODE_COUNT];

enum tg_field {
    TG_F_PLAN,
    TG_F_MATCH,
    TG_F_PORTS,
    TG_F_MODE,
    TG_F_PACKET_RATE,
    TG_F_PACKET_BURST,
    TG_F_BYTE_RATE,
    TG_F_BYTE_BURST,
    TG_F_EGRESS_RATE,
    TG_F_CONNECTION_RATE,
    TG_F_CONNECTION_BURST,
    TG_F_MAX_CONNECTIONS,
    TG_F_REQUEST_RATE,
    TG_F_REQUEST_BURST,
    TG_F_TOKEN_RATE,
    TG_F_TOKEN_BURST,
    TG_F_MAX_IN_FLIGHT,
    TG_F_WEIGHT,
    TG_F_MODELS,
    TG_F_DEFAULT_TYPE,
    TG_F_ALLOW_FALLBACK,
    TG_F_ALLOW_KEYLESS,
    TG_F_QUOTA,
    TG_F_QUOTA_ANCHOR,
    TG_F_TIMEZONE,
    TG_F_TASK_MAX_CALLS,
    TG_F_TASK_MAX_TOKENS,
    TG_F_TASK_MAX_DEPTH,
    TG_F_SESSION_MAX_CALLS,
    TG_F_SESSION_MAX_TOKENS,
    TG_F_ALIASES,
    TG_F_INPUT_WEIGHT,
    TG_F_OUTPUT_WEIGHT,
    TG_F_CACHED_WEIGHT,
    TG_F_LONG_CONTEXT_ABOVE,
    TG_F_LONG_CONTEXT_WEIGHT,
    TG_F_CONTEXT_LENGTH,
    TG_F_SLOTS,
    TG_F_TOKEN_SLOTS,
    TG_F_QUEUE_DEPTH,
    TG_F_QUEUE_TIMEOUT,
    TG_F_FALLBACK,
    TG_F_LIGHT_MODEL,
    TG_F_LIGHT_BELOW,
    TG_F_METRICS_URL,
    TG_F_DEFAULT_MAX_TOKENS,
    TG_F_MAX_TOKENS,
    TG_F_STOP_REPETITION,
    TG_F_DEFAULT_MODEL,
    TG_F_SHARED_SOURCES,
    TG_F_SHARE_FLOOR,
    TG_F_IDLE_TIMEOUT,
    TG_F_DEDUP_WINDOW,
    TG_F_RETENTION,
    TG_FIELD_COUNT,
};

/* The syntax of a field's value. TG_AS_NAMES and those after it are lists. */
enum tg_syntax {
    TG_AS_COUNT,
    TG_AS_BYTES,
    TG_AS_RATE,
    TG_AS_BYTE_RATE,
    TG_AS_QUOTA,
    TG_AS_RATIO,
    TG_AS_DURATION,
    TG_AS_DATE,
    TG_AS_ZONE,
    TG_AS_FLAG,
    TG_AS_MODE,
    TG_AS_NAME,
    TG_AS_NAMES,
    TG_AS_URLS,
    TG_AS_PREFIXES,
    TG_AS_PORTS,
    TG_SYNTAX_COUNT,
};
extern const char *const tg_syntax_examples[TG_SYNTAX_COUNT];

struct tg_field_spec {
    const char *name;
    enum tg_syntax syntax;
    unsigned kind_mask; /* bit k is set if objects of kind k have the field */
    const char *help;
    const char *default_text; /* the value when unset; NULL for unlimited, or for no value */
    const char *min, *max;    /* NULL if only the syntax bounds the value */
};
extern const struct tg_field_spec tg_fields[TG_FIELD_COUNT];

static inline bool tg_field_is_list(enum tg_field field)
{
    return tg_fields[field].syntax >= TG_AS_NAMES;
}

/* The field of `kind` called `name`, ignoring case. Returns -EINVAL if none, and suggests the closest name.
 */
[[nodiscard]] int tg_field_find(enum tg_object_kind kind, const char *name, struct tg_error *err);
