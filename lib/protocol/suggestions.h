#pragma once

#include "include/tollgate/protocol.h"

/* The default `suggestion` of a refusal, by its code. NULL for TG_OK. */
extern const char *const tg_code_suggestions[TG_CODES];
