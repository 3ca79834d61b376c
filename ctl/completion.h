/* `tollctl --complete WORD...`, which the shell's completion runs. */
#pragma once

/* Print the completions of the last of `arguments`, which may be an empty string, one per line. */
void tg_ctl_print_completions(char **arguments);
