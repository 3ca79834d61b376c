/* The module's filters, which report the request body and the response to the session. */
#pragma once

void tg_filter_install(void);
