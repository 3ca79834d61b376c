/* All of tollctl's commands and options, for the parser, the help, the completion and the manual page. */
#pragma once

#include "ctl/command.h"

/* The context that option parsing writes to. */
extern struct tg_ctl_context tg_ctl;

/* Returns a static, NULL-terminated array of all commands. */
const struct tg_ctl_command *const *tg_ctl_get_commands(void);

bool tg_ctl_has_noun(const struct tg_ctl_command *command, const char *word);

/* Format the noun, verb and arguments of `command`. The caller frees the result. */
char *tg_ctl_format_usage(const struct tg_ctl_command *command);

/* The options that every command accepts. */
extern const GOptionEntry tg_ctl_common_options[];

/* The other options of `command`, which may be NULL, ending with a zeroed entry. The caller frees the array.
 */
GOptionEntry *tg_ctl_get_options(const struct tg_ctl_command *command);

/* The option that `argument` names, if it takes a value; otherwise NULL. The options of `command`, which may
 * be NULL, are searched first. */
const GOptionEntry *tg_ctl_find_value_option(const struct tg_ctl_command *command, const char *argument);

/* The `arguments` that are neither options nor option values. The caller frees the NULL-terminated array
 * only. */
char **tg_ctl_get_positional_args(char **arguments);

/* The command named by the first one or two of `words`, or NULL. */
const struct tg_ctl_command *tg_ctl_find_command(char *const *words);
