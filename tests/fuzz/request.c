/* Fuzzes the request parser and rewriter. The input's length selects the API and the chunk size. */
#include "tests/support/meter_oracle.h"

int LLVMFuzzerTestOneInput(const char *data, size_t length);

int LLVMFuzzerTestOneInput(const char *data, size_t length)
{
    oracle_check_request(TG_API_CHAT + length % TG_API_MESSAGES, data, length, 1 + length % 13);
    return 0;
}
