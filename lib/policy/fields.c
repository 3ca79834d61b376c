#include "lib/policy/fields.h"

#include "lib/base/text.h"

#include <errno.h>

const char *const tg_kind_names[TG_KIND_COUNT] = {"host", "plan", "tenant", "model", "type"};
const char *const tg_section_names[TG_KIND_COUNT] = {"host", "plans", "tenants", "models", "types"};
const char *const tg_mode_names[TG_MODE_COUNT] = {"enforce", "observe", "suspended"};

const char *const tg_syntax_examples[TG_SYNTAX_COUNT] = {
    [TG_AS_COUNT] = "100",
    [TG_AS_BYTES] = "4MiB",
    [TG_AS_RATE] = "10k/min",
    [TG_AS_BYTE_RATE] = "100Mbit/s",
    [TG_AS_QUOTA] = "5M/month",
    [TG_AS_RATIO] = "0.25",
    [TG_AS_DURATION] = "90s",
    [TG_AS_DATE] = "2026-01-31",
    [TG_AS_ZONE] = "Europe/Berlin",
    [TG_AS_FLAG] = "true",
    [TG_AS_MODE] = "observe",
    [TG_AS_NAME] = "NAME",
    [TG_AS_NAMES] = "NAME,NAME",
    [TG_AS_URLS] = "http://HOST/metrics",
    [TG_AS_PREFIXES] = "192.0.2.0/24",
    [TG_AS_PORTS] = "8000,9000-9100",
};

#define HOST (1 << TG_HOST)
#define TENANT (1 << TG_TENANT)
#define MODEL (1 << TG_MODEL)
#define TYPE (1 << TG_TYPE)
#define INHERITED (TENANT | 1 << TG_PLAN)
#define KERNEL (INHERITED | HOST)
#define CALLS (INHERITED | HOST | MODEL)

// clang-format off
const struct tg_field_spec tg_fields[TG_FIELD_COUNT] = {
    [TG_F_PLAN] = {"plan", TG_AS_NAME, TENANT, .help = "the plan whose fields it inherits"},
    [TG_F_MATCH] = {"match", TG_AS_PREFIXES, TENANT, .help = "its source prefixes; the longest match wins"},
    [TG_F_PORTS] = {"ports", TG_AS_PORTS, TENANT, .help = "destination ports whose traffic belongs to it"},
    [TG_F_MODE] = {"mode", TG_AS_MODE, KERNEL, "enforce, observe or suspended", .default_text = "enforce"},
    [TG_F_PACKET_RATE] = {"packet_rate", TG_AS_RATE, KERNEL, .help = "ingress packets"},
    [TG_F_PACKET_BURST] = {"packet_burst", TG_AS_COUNT, KERNEL, .help = "the burst of packet_rate"},
    [TG_F_BYTE_RATE] = {"byte_rate", TG_AS_BYTE_RATE, KERNEL, .help = "ingress bytes"},
    [TG_F_BYTE_BURST] = {"byte_burst", TG_AS_BYTES, KERNEL, .help = "the burst of byte_rate"},
    [TG_F_EGRESS_RATE] = {"egress_rate", TG_AS_BYTE_RATE, KERNEL, .help = "egress bytes"},
    [TG_F_CONNECTION_RATE] = {"connection_rate", TG_AS_RATE, KERNEL, .help = "new connections"},
    [TG_F_CONNECTION_BURST] = {"connection_burst", TG_AS_COUNT, KERNEL, .help = "the burst of connection_rate"},
    [TG_F_MAX_CONNECTIONS] = {"max_connections", TG_AS_COUNT, KERNEL, "open connections", .max = "1G"},
    [TG_F_REQUEST_RATE] = {"request_rate", TG_AS_RATE, CALLS, .help = "calls"},
    [TG_F_REQUEST_BURST] = {"request_burst", TG_AS_COUNT, CALLS, .help = "the burst of request_rate"},
    [TG_F_TOKEN_RATE] = {"token_rate", TG_AS_RATE, CALLS, .help = "weighted tokens"},
    [TG_F_TOKEN_BURST] = {"token_burst", TG_AS_COUNT, CALLS, .help = "the burst of token_rate"},
    [TG_F_MAX_IN_FLIGHT] = {"max_in_flight", TG_AS_COUNT, CALLS, .help = "calls running or queued"},
    [TG_F_WEIGHT] = {"weight", TG_AS_RATIO, INHERITED, "its weight in a model's fair queue", "1", "0.001", "1000000"},
    [TG_F_MODELS] = {"models", TG_AS_NAMES, INHERITED, .help = "the only models that it may call"},
    [TG_F_DEFAULT_TYPE] = {"default_type", TG_AS_NAME, INHERITED, "the type of a call that names none", .default_text = "chat"},
    [TG_F_ALLOW_FALLBACK] = {"allow_fallback", TG_AS_FLAG, INHERITED, "use the fallback model after a queue timeout", .default_text = "false"},
    [TG_F_ALLOW_KEYLESS] = {"allow_keyless", TG_AS_FLAG, INHERITED, "calls from its prefixes need no API key", .default_text = "false"},
    [TG_F_QUOTA] = {"quota", TG_AS_QUOTA, INHERITED, .help = "weighted tokens a day, week or month"},
    [TG_F_QUOTA_ANCHOR] = {"quota_anchor", TG_AS_DATE, INHERITED, "a date and time at which a period starts", .default_text = "2001-01-01"},
    [TG_F_TIMEZONE] = {"timezone", TG_AS_ZONE, INHERITED, "the time zone of its quota periods", .default_text = "UTC"},
    [TG_F_TASK_MAX_CALLS] = {"task_max_calls", TG_AS_COUNT, INHERITED, .help = "calls in one task"},
    [TG_F_TASK_MAX_TOKENS] = {"task_max_tokens", TG_AS_COUNT, INHERITED, .help = "weighted tokens in one task"},
    [TG_F_TASK_MAX_DEPTH] = {"task_max_depth", TG_AS_COUNT, INHERITED, .help = "levels of sub-calls"},
    [TG_F_SESSION_MAX_CALLS] = {"session_max_calls", TG_AS_COUNT, INHERITED, .help = "calls in one session"},
    [TG_F_SESSION_MAX_TOKENS] = {"session_max_tokens", TG_AS_COUNT, INHERITED, .help = "weighted tokens in one session"},
    [TG_F_ALIASES] = {"aliases", TG_AS_NAMES, MODEL, .help = "its other names"},
    [TG_F_INPUT_WEIGHT] = {"input_weight", TG_AS_RATIO, MODEL, "the cost of an input token", "1", .max = "1000000"},
    [TG_F_OUTPUT_WEIGHT] = {"output_weight", TG_AS_RATIO, MODEL, "the cost of an output token", "1", .max = "1000000"},
    [TG_F_CACHED_WEIGHT] = {"cached_weight", TG_AS_RATIO, MODEL, "the cost of a cached token; as input if unset", .max = "1000000"},
    [TG_F_LONG_CONTEXT_ABOVE] = {"long_context_above", TG_AS_COUNT, MODEL, .help = "input tokens above which long_context_weight applies"},
    [TG_F_LONG_CONTEXT_WEIGHT] = {"long_context_weight", TG_AS_RATIO, MODEL, "the cost multiplier above long_context_above", "1", .max = "1000"},
    [TG_F_CONTEXT_LENGTH] = {"context_length", TG_AS_COUNT, MODEL, .help = "input and output tokens in one call"},
    [TG_F_SLOTS] = {"slots", TG_AS_COUNT, MODEL, .help = "calls running; the rest queue"},
    [TG_F_TOKEN_SLOTS] = {"token_slots", TG_AS_COUNT, MODEL, .help = "context tokens of the calls running"},
    [TG_F_QUEUE_DEPTH] = {"queue_depth", TG_AS_COUNT, MODEL, .help = "calls queued"},
    [TG_F_QUEUE_TIMEOUT] = {"queue_timeout", TG_AS_DURATION, MODEL, "the maximum time in the queue", "30s", .max = "24h"},
    [TG_F_FALLBACK] = {"fallback", TG_AS_NAME, MODEL, .help = "the model to offer after a queue timeout"},
    [TG_F_LIGHT_MODEL] = {"light_model", TG_AS_NAME, MODEL, .help = "the model for calls under light_below"},
    [TG_F_LIGHT_BELOW] = {"light_below", TG_AS_COUNT, MODEL, .help = "input plus max_tokens under which a call runs on light_model"},
    [TG_F_METRICS_URL] = {"metrics_url", TG_AS_URLS, MODEL, .help = "the http:// or https:// Prometheus endpoint of each replica"},
    [TG_F_DEFAULT_MAX_TOKENS] = {"default_max_tokens", TG_AS_COUNT, TYPE, "max_tokens of a call that names none", .min = "1", .max = "4G"},
    [TG_F_MAX_TOKENS] = {"max_tokens", TG_AS_COUNT, TYPE, "the highest max_tokens granted", .max = "4G"},
    [TG_F_STOP_REPETITION] = {"stop_repetition", TG_AS_FLAG, TYPE, "have the gateway end a response that repeats itself", .default_text = "false"},
    [TG_F_DEFAULT_MODEL] = {"default_model", TG_AS_NAME, HOST, .help = "the model used for an unknown or missing model name"},
    [TG_F_SHARED_SOURCES] = {"shared_sources", TG_AS_PREFIXES, HOST, .help = "proxies and NATs that carry several tenants"},
    [TG_F_SHARE_FLOOR] = {"share_floor", TG_AS_RATIO, HOST, "the lowest share", "0.05", "0.001", "1"},
    [TG_F_IDLE_TIMEOUT] = {"idle_timeout", TG_AS_DURATION, HOST, "how long an idle connection is tracked", "2h", "1s", "365d"},
    [TG_F_DEDUP_WINDOW] = {"dedup_window", TG_AS_DURATION, HOST, "how long a repeated settle or idempotency key is recognised", "1h", "1s", "7d"},
    [TG_F_RETENTION] = {"retention", TG_AS_DURATION, HOST, "how long individual ledger entries are kept", "400d", .min = "1s"},
};
// clang-format on

static int report_unknown_field(enum tg_object_kind kind, const char *name, struct tg_error *err)
{
    const char *nearest = NULL;
    int min_distance = 4;

    for (int field = 0; field < TG_FIELD_COUNT; field++) {
        int distance = tg_text_get_edit_distance(name, tg_fields[field].name);

        if (distance == 0)
            return tg_fail(err, -EINVAL, "not a field of a %s", tg_kind_names[kind]);
        if (distance < min_distance && tg_fields[field].kind_mask & 1 << kind) {
            min_distance = distance;
            nearest = tg_fields[field].name;
        }
    }
    if (nearest)
        return tg_fail(err, -EINVAL, "unknown field (did you mean %s?)", nearest);
    return tg_fail(err, -EINVAL, "unknown field (`tollctl %s fields` lists them)", tg_kind_names[kind]);
}

int tg_field_find(enum tg_object_kind kind, const char *name, struct tg_error *err)
{
    char normalized[64];

    g_strlcpy(normalized, name, sizeof(normalized));
    for (char *c = g_strstrip(normalized); *c; c++)
        *c = *c == '-' ? '_' : g_ascii_tolower(*c);
    for (int field = 0; field < TG_FIELD_COUNT; field++)
        if (tg_fields[field].kind_mask & 1 << kind && strcmp(tg_fields[field].name, normalized) == 0)
            return field;
    return report_unknown_field(kind, normalized, err);
}
