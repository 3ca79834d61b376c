/* tollctl: finds the command, parses its options, runs it and sets the exit status. */
#include "ctl/command_table.h"
#include "ctl/completion.h"
#include "lib/base/log.h"
#include "lib/base/text.h"
#include "lib/base/version.h"

#include <locale.h>
#include <stdio.h>

/* Format the usage of the commands for `noun`, or of all commands if it is NULL. The caller frees it. */
static char *format_commands(const char *noun)
{
    GString *text = g_string_new(NULL);

    for (const struct tg_ctl_command *const *each = tg_ctl_get_commands(); *each; each++) {
        g_autofree char *usage = tg_ctl_format_usage(*each);

        if (!noun || tg_ctl_has_noun(*each, noun))
            g_string_append_printf(text, "\n  %s\n      %s", usage, (*each)->summary);
    }
    return g_string_free(text, false);
}

/* GOption keeps only an option's last value, so `--call a --call b` would silently refund only b. */
static int reject_repeated_options(const GOptionEntry *options, char *const *argv)
{
    for (const GOptionEntry *option = options; option->long_name; option++) {
        g_autofree char *joined = g_strconcat("--", option->long_name, "=", NULL);
        int count = 0;

        if (option->arg == G_OPTION_ARG_NONE || option->arg == G_OPTION_ARG_FILENAME_ARRAY)
            continue;
        for (char *const *word = argv; *word && strcmp(*word, "--") != 0; word++)
            count += g_str_has_prefix(*word, joined) ||
                     (g_str_has_prefix(*word, "--") && strcmp(*word + 2, option->long_name) == 0);
        if (count > 1)
            return tg_fail(&tg_ctl.err, TG_USAGE_ERROR, "--%s can be given only once", option->long_name);
    }
    return 0;
}

/* Parse the options and remove them from `argv`. `command` may be NULL. */
static int parse_options(const struct tg_ctl_command *command, int *argc, char ***argv)
{
    g_autofree char *usage = command ? tg_ctl_format_usage(command) : g_strdup("COMMAND");
    g_autofree char *list = format_commands(NULL), *summary = g_strconcat("Commands:", list, NULL);
    g_autofree GOptionEntry *options = tg_ctl_get_options(command);
    g_autoptr(GOptionContext) context = g_option_context_new(usage);
    g_autoptr(GError) error = NULL;

    if (reject_repeated_options(options, *argv))
        return TG_USAGE_ERROR;
    g_option_context_set_summary(context, command ? command->summary : summary);
    g_option_context_add_main_entries(context, options, NULL);
    g_option_context_add_main_entries(context, tg_ctl_common_options, NULL);
    if (!g_option_context_parse(context, argc, argv, &error))
        return tg_fail(&tg_ctl.err, TG_USAGE_ERROR, "%s; usage: tollctl %s", error->message, usage);
    return 0;
}

static int report_unknown_command(char *const *words)
{
    g_autofree char *matching = format_commands(words[0]), *all = format_commands(NULL);

    fprintf(stderr, "Commands:%s\n", *matching ? matching : all);
    if (!words[0])
        return tg_fail(&tg_ctl.err, TG_USAGE_ERROR, "name a command");
    return tg_fail(&tg_ctl.err, TG_USAGE_ERROR, "unknown command '%.60s%s%.60s'", words[0],
                   *matching && words[1] ? " " : "", *matching && words[1] ? words[1] : "");
}

/* Prepend a space to a range such as -2h..-1h, so that GOption does not parse it as an option. */
static void escape_relative_ranges(char **argv, GPtrArray *copies)
{
    for (char **argument = argv + 1; *argument; argument++)
        if (**argument == '-' && g_ascii_isdigit((*argument)[1]) && strstr(*argument, ".."))
            g_ptr_array_add(copies, *argument = g_strconcat(" ", *argument, NULL));
}

/* GOption leaves "--" in `argv` if an argument after it starts with a dash. */
static void remove_separator(int *argc, char **argv)
{
    for (int i = 1; i + 1 < *argc; i++)
        if (strcmp(argv[i], "--") == 0) {
            memmove(argv + i, argv + i + 1, ((*argc)-- - i) * sizeof(*argv));
            return;
        }
}

static int run_command(int argc, char **argv)
{
    g_autoptr(GPtrArray) copies = g_ptr_array_new_with_free_func(g_free);

    escape_relative_ranges(argv, copies);

    g_autofree char **words = tg_ctl_get_positional_args(argv + 1);
    const struct tg_ctl_command *command = tg_ctl_find_command(words);
    int status = parse_options(command, &argc, &argv);

    if (status == 0 && tg_ctl.version)
        return printf("tollctl %s\n", TG_VERSION) < 0;
    if (!command && (words[0] || status == 0))
        return report_unknown_command(words);
    if (status || !command)
        return status;

    remove_separator(&argc, argv);

    g_autofree char *usage = tg_ctl_format_usage(command);
    int skipped = command->verb ? 3 : 2, count = argc - skipped;

    if (count < command->min_args || count > command->max_args)
        return tg_fail(&tg_ctl.err, TG_USAGE_ERROR, "usage: tollctl %s", usage);
    tg_ctl.kind = MAX(tg_text_find(tg_kind_names, TG_KIND_COUNT, words[0]), 0);
    tg_ctl.args = argv + skipped;
    return command->run(&tg_ctl);
}

int main(int argc, char **argv)
{
    int status = 0;

    setlocale(LC_CTYPE, "");
    if (g_strcmp0(argv[1], "--complete") == 0)
        tg_ctl_print_completions(argv + 2);
    else
        status = run_command(argc, argv);
    if ((fflush(stdout) || ferror(stdout)) && status == 0)
        status = tg_fail_errno(&tg_ctl.err, -(errno ?: EIO), "cannot write the output");
    if (status)
        tg_log(LOG_ERR, "%s", tg_ctl.err.text);
    tg_ctl_clear(&tg_ctl);
    return status == TG_USAGE_ERROR ? 2 : status != 0;
}
