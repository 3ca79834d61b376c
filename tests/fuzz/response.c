/* Fuzzes the response filter. The input's length selects the request parameters and the chunk size. */
#include "tests/support/meter_oracle.h"

int LLVMFuzzerTestOneInput(const char *data, size_t length);

int LLVMFuzzerTestOneInput(const char *data, size_t length)
{
    struct tg_request_params params = {.api = TG_API_CHAT + length % TG_API_MESSAGES,
                                       .prompt_count = 1,
                                       .choice_count = 1 + length % 3,
                                       .max_tokens = length % 7 ? 3 : TG_UNSET,
                                       .input_estimate = 1,
                                       .include_usage = length % 2,
                                       .detect_repetition = length % 11 == 0,
                                       .hide_errors = length % 23 < 11 && length <= TG_RESPONSE_MAX_BUFFERED,
                                       .remove_progress = length % 17 < 8,
                                       .remove_running_usage = length % 17 < 8};

    oracle_check_response(&params, length % 19 != 0, data, length, length * 2 / 3, 1 + length % 13);
    return 0;
}
