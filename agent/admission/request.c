#include "agent/admission/request.h"

#include "lib/protocol/suggestions.h"

#include <stdarg.h>
#include <stdio.h>

bool tg_refuse(struct tg_refusal *refusal, enum tg_code code, enum tg_scope scope, const char *dimension,
               const char *format, ...)
{
    va_list args;

    *refusal = (struct tg_refusal){code, scope, dimension, .suggestion = tg_code_suggestions[code]};
    va_start(args, format);
    vsnprintf(refusal->message, sizeof(refusal->message), format, args);
    va_end(args);
    return false;
}

void tg_admission_result_init(struct tg_admission_result *result, const char *call)
{
    *result = (struct tg_admission_result){
        .labels.call = call,
        .max_tokens = TG_UNSET,
        .requests.limit = TG_UNSET,
        .tokens.limit = TG_UNSET,
        .session = TG_NO_BUDGET_LIMITS,
        .task = TG_NO_BUDGET_LIMITS,
    };
}
