#pragma once

/* How a server can be asked to report usage during a stream. It is learned from the server's responses. */
enum tg_server_kind {
    TG_SERVER_UNKNOWN,   /* it is not asked */
    TG_SERVER_LLAMA_CPP, /* timings_per_token and return_progress */
    TG_SERVER_VLLM,      /* stream_options.continuous_usage_stats, which SGLang has too */
};
