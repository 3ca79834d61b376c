/* One metered call. Build: cc metered_call.c -ltollgate. Usage: metered_call CONTROL_SOCKET API_KEY CALL_ID
 */
#include <stdio.h>
#include <string.h>
#include <tollgate/client.h>

/* Returns 0, -errno, or 1 after a refusal. */
static int meter_call(struct tg_client *client, struct tg_client_call *call, struct tg_client_reply *reply)
{
    int status = tg_client_reserve(client, call, reply);

    if (status || reply->code != TG_OK)
        return status ? status : 1;
    if (call->granted.max_tokens < 10) /* lowered too far to be worth running */
        return tg_client_cancel(client, call, reply);
    /* The "model" writes ten tokens at a time. A lost progress report needs no retry. */
    while (call->output_tokens + 10 <= call->granted.max_tokens && !reply->stop) {
        call->output_tokens += 10;
        tg_client_progress(client, call, reply);
    }
    status = tg_client_settle(client, call, TG_COMPLETED, NULL, reply);
    return status ? status : reply->code != TG_OK;
}

int main(int argc, char **argv)
{
    if (argc != 4)
        return 2;

    struct tg_client_call call = {.id = argv[3], .api_key = argv[2], .input_tokens = 100, .max_tokens = 50};
    struct tg_client_reply reply;
    struct tg_client *client = NULL;
    int status = tg_client_open(argv[1], 60000, &client);

    if (status == 0)
        status = meter_call(client, &call, &reply);
    if (status < 0)
        printf("no agent: %s\n", strerror(-status));
    else if (status)
        printf("%s: %s\n", tg_code_names[reply.code], reply.message);
    else
        printf("charged %lld\n", (long long)reply.charged);
    if (client)
        tg_client_close(client);
    return status != 0;
}
