#include "ctl/command_table.h"

#include "include/tollgate/protocol.h"

static const struct tg_ctl_command *const command_lists[] = {
    tg_ctl_status_commands, tg_ctl_top_commands,    tg_ctl_object_commands,     tg_ctl_policy_commands,
    tg_ctl_key_commands,    tg_ctl_report_commands, tg_ctl_compensate_commands, tg_ctl_hint_commands,
    tg_ctl_ledger_commands, tg_ctl_fleet_commands,
};

struct tg_ctl_context tg_ctl;

const GOptionEntry tg_ctl_common_options[] = {
    {"run-dir", 0, 0, G_OPTION_ARG_FILENAME, &tg_ctl.run_dir,
     "The directory of the agent's sockets (TOLLGATE_RUN_DIR, or " TG_DEFAULT_RUN_DIR ")", "DIR"},
    {"json", 0, 0, G_OPTION_ARG_NONE, &tg_ctl.json, "Print JSON", NULL},
    {"version", 0, 0, G_OPTION_ARG_NONE, &tg_ctl.version, "Print the version", NULL},
    {},
};

/* A command accepts those that its `usage` names. */
static const GOptionEntry shared_options[] = {
    {"dry-run", 0, 0, G_OPTION_ARG_NONE, &tg_ctl.dry_run, "Print the changes without applying them", NULL},
    {"tenant", 0, 0, G_OPTION_ARG_FILENAME, &tg_ctl.tenant, "Only this tenant", "NAME"},
    {"state-dir", 0, 0, G_OPTION_ARG_FILENAME, &tg_ctl.state_dir,
     "Read the ledger in this directory, without the agent", "DIR"},
    {"pin-dir", 0, 0, G_OPTION_ARG_FILENAME, &tg_ctl.pin_dir,
     "The directory of the pinned programs, if the agent is not running", "DIR"},
    {},
};

const struct tg_ctl_command *const *tg_ctl_get_commands(void)
{
    static GPtrArray *commands;

    if (!commands) {
        commands = g_ptr_array_new();
        for (size_t i = 0; i < G_N_ELEMENTS(command_lists); i++)
            for (const struct tg_ctl_command *command = command_lists[i]; command->noun; command++)
                g_ptr_array_add(commands, (void *)command);
        g_ptr_array_add(commands, NULL);
    }
    return (const struct tg_ctl_command *const *)commands->pdata;
}

bool tg_ctl_has_noun(const struct tg_ctl_command *command, const char *word)
{
    g_auto(GStrv) nouns = g_strsplit(command->noun, "|", -1);

    return g_strv_contains((const char *const *)nouns, word);
}

char *tg_ctl_format_usage(const struct tg_ctl_command *command)
{
    return g_strchomp(g_strdup_printf("%s %s%s%s", command->noun, command->verb ?: "",
                                      command->verb ? " " : "", command->usage));
}

static const GOptionEntry *find_option(const GOptionEntry *entries, const char *name)
{
    for (; entries && entries->long_name; entries++)
        if (strcmp(entries->long_name, name) == 0)
            return entries;
    return NULL;
}

GOptionEntry *tg_ctl_get_options(const struct tg_ctl_command *command)
{
    GArray *options = g_array_sized_new(true, true, sizeof(GOptionEntry), 1);

    for (const GOptionEntry *option = command ? command->options : NULL; option && option->long_name;
         option++)
        g_array_append_vals(options, option, 1);
    for (const GOptionEntry *option = shared_options; command && option->long_name; option++) {
        g_autofree char *flag = g_strconcat("--", option->long_name, NULL);

        if (strstr(command->usage, flag) && !find_option(command->options, option->long_name))
            g_array_append_vals(options, option, 1);
    }
    return (GOptionEntry *)g_array_free(options, false);
}

const GOptionEntry *tg_ctl_find_value_option(const struct tg_ctl_command *command, const char *argument)
{
    const char *name = g_str_has_prefix(argument, "--") ? argument + 2 : "";
    const GOptionEntry *option = find_option(command ? command->options : NULL, name)
        ?: find_option(tg_ctl_common_options, name) ?: find_option(shared_options, name);

    for (const struct tg_ctl_command *const *each = tg_ctl_get_commands(); !option && *each; each++)
        option = find_option((*each)->options, name);
    return option && option->arg != G_OPTION_ARG_NONE ? option : NULL;
}

char **tg_ctl_get_positional_args(char **arguments)
{
    char **words = g_new0(char *, g_strv_length(arguments) + 2), **next = words;

    for (; *arguments; arguments++)
        if (**arguments != '-')
            *next++ = *arguments;
        else if (arguments[1] && tg_ctl_find_value_option(NULL, *arguments))
            arguments++;
    return words;
}

const struct tg_ctl_command *tg_ctl_find_command(char *const *words)
{
    for (const struct tg_ctl_command *const *each = tg_ctl_get_commands(); words[0] && *each; each++)
        if (tg_ctl_has_noun(*each, words[0]) && (!(*each)->verb || g_strcmp0((*each)->verb, words[1]) == 0))
            return *each;
    return NULL;
}
