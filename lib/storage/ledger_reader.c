#include "lib/storage/ledger_reader.h"

#define POLL_INTERVAL_MS 50

int tg_ledger_reader_wait_complete(struct tg_ledger_reader *reader, int64_t *until, int timeout_ms,
                                   struct tg_error *err)
{
    for (int64_t replicated_until; reader->get_replicated_until; timeout_ms -= POLL_INTERVAL_MS) {
        int status = reader->get_replicated_until(reader, &replicated_until, err);

        if (status)
            return status;
        if (replicated_until >= *until || timeout_ms <= 0) {
            *until = MIN(*until, replicated_until);
            break;
        }
        g_usleep(POLL_INTERVAL_MS * 1000UL);
    }
    return 0;
}
