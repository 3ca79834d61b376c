#include "gateway/meter/allow_list.h"

#include <glib.h>
#include <string.h>

// clang-format off
static const char *const text_fields[] = {
    "chat_template_kwargs", "documents", "functions", "input", "instructions", "messages", "output_config",
    "output_format", "prediction", "prompt", "prompt_embeds", "response_format", "suffix", "system", "text",
    "tools",
    NULL,
};

static const char *const option_fields[] = {
    /* The OpenAI and Anthropic APIs, except mcp_servers, container, web_search_options and fallbacks. */
    "audio", "background", "best_of", "betas", "cache_control", "client_metadata", "compaction",
    "context_management", "conversation", "diagnostics", "dimensions", "echo", "encoding_format",
    "frequency_penalty", "function_call", "include", "inference_geo", "logit_bias", "logprobs",
    "max_completion_tokens", "max_output_tokens", "max_tokens", "max_tool_calls", "metadata", "modalities",
    "model", "moderation", "n", "parallel_tool_calls", "presence_penalty", "previous_response_id",
    "prompt_cache_key", "prompt_cache_options", "prompt_cache_retention", "reasoning", "reasoning_effort",
    "safety_identifier", "seed", "service_tier", "speed", "stop", "stop_sequences", "store", "stream",
    "stream_options", "temperature", "thinking", "tool_choice", "top_k", "top_logprobs", "top_p",
    "truncation", "user", "user_profile_id", "verbosity",
    /* vLLM, SGLang, llama.cpp and Ollama. */
    "adaptive_decay", "adaptive_target", "add_generation_prompt", "add_special_tokens", "allowed_token_ids",
    "bad_words", "cache_prompt", "cache_salt", "continue_final_message", "dry_allowed_length", "dry_base",
    "dry_multiplier", "dry_penalty_last_n", "dry_sequence_breakers", "dynatemp_exponent", "dynatemp_range",
    "ebnf", "embd_normalize", "embed_dtype", "endianness", "grammar", "guided_choice", "guided_grammar",
    "guided_json", "guided_regex", "ignore_eos", "include_reasoning", "include_stop_str_in_output",
    "json_schema", "max_new_tokens", "min_keep", "min_p", "min_tokens", "mirostat", "mirostat_eta",
    "mirostat_tau", "n_cmpl", "n_predict", "n_probs", "no_stop_trim", "reasoning_budget_tokens",
    "reasoning_format", "regex", "repeat_last_n", "repeat_penalty", "repetition_detection",
    "repetition_penalty", "return_progress", "return_token_ids", "return_tokens_as_token_ids", "samplers",
    "separate_reasoning", "skip_special_tokens", "spaces_between_special_tokens", "stop_regex",
    "stop_token_ids", "stream_reasoning", "structured_outputs", "think", "thinking_budget_tokens",
    "thinking_token_budget", "timings_per_token", "top_n_sigma", "truncate_prompt_tokens",
    "truncation_side", "typical_p", "use_activation", "xtc_probability", "xtc_threshold",
    NULL,
};

/* Other names could be arguments of transformers' apply_chat_template(), such as `padding` or `tools`. */
static const char *const template_variables[] = {
    "add_vision_id", "clear_thinking", "drop_thinking", "enable_thinking", "low_effort", "model_identity",
    "preserve_thinking", "reasoning_effort", "thinking", "thinking_budget", "thinking_mode",
    "truncate_history_thinking",
    NULL,
};

/* Tools that the client runs. An Anthropic tool with no type is one of them. */
static const char *const tool_types[] = {
    "function", "custom", "namespace", "local_shell", "shell", "apply_patch", "computer*", "tool_search",
    "bash_*", "text_editor_*", "memory_*",
    NULL,
};

/* No supported server reads these, except to parse the request or to trace it. */
static const char *const headers[] = {
    /* HTTP and browsers. nginx itself replaces or drops the hop-by-hop headers. */
    "host", "user-agent", "accept*", "content-*", "connection", "te", "transfer-encoding", "expect",
    "keep-alive", "upgrade", "http2-settings", "cache-control", "pragma", "priority", "origin", "referer",
    "dnt", "sec-*",
    /* The APIs, their SDKs, and coding agents. */
    "authorization", "x-api-key", "idempotency-key", "tollgate-*", "x-stainless-*", "anthropic-*",
    "openai-*", "x-openai-*", "x-claude-code-*", "x-app", "x-client-request-id", "x-codex-*", "originator",
    "version", "session-id", "thread-id", "x-opencode-*", "x-parent-session-id", "x-session-affinity",
    "http-referer", "x-title",
    /* Proxies and tracing. */
    "forwarded", "x-forwarded-*", "x-real-ip", "via", "cf-*", "cdn-loop", "true-client-ip", "traceparent",
    "tracestate", "baggage", "b3", "x-b3-*", "x-amzn-trace-id", "x-cloud-trace-context", "sentry-trace",
    NULL,
};
// clang-format on

static bool matches_any(const char *const *patterns, const char *name, size_t length,
                        int (*compare)(const char *, const char *, size_t))
{
    for (; patterns && *patterns; patterns++) {
        const char *pattern = *patterns;

        if (*pattern != '*' && (length == 0 || (*pattern | 0x20) != (*name | 0x20)))
            continue;

        size_t prefix_length = strcspn(pattern, "*");

        if ((pattern[prefix_length] ? length >= prefix_length : length == prefix_length) &&
            compare(pattern, name, prefix_length) == 0)
            return true;
    }
    return false;
}

static bool is_listed(const char *const *patterns, const char *name)
{
    return matches_any(patterns, name, strlen(name), strncmp);
}

enum tg_field_class tg_classify_body_field(const char *name, const char *const *extra)
{
    static const char template_prefix[] = "chat_template_kwargs.";

    if (is_listed(text_fields, name))
        return TG_FIELD_TEXT;
    if (is_listed(option_fields, name))
        return TG_FIELD_OPTION;
    if (g_str_has_prefix(name, template_prefix) &&
        is_listed(template_variables, name + strlen(template_prefix)))
        return TG_FIELD_TEXT;
    return is_listed(extra, name) ? TG_FIELD_TEXT : TG_FIELD_REMOVED;
}

bool tg_is_tool_allowed(const char *name, const char *const *extra)
{
    return is_listed(tool_types, name + strlen("tools.")) || is_listed(extra, name);
}

bool tg_is_header_allowed(const char *name, size_t length, const char *const *extra)
{
    return matches_any(headers, name, length, strncmp) ||
           matches_any(extra, name, length, g_ascii_strncasecmp);
}
