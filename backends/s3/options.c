/* Each is taken from the config file's [bucket NAME], so that a store and its mirror can differ;
 * else from a variable; else from the profile's s3 block. */
#include "backends/s3/options.h"

#include "base/error.h"
#include "base/text.h"

#include <string.h>
#include <strings.h>

#define KMS "aws:kms"

static int read_word(const char **out, const struct aws_settings *settings, const char *bucket,
                     const char *variable, const char *nested)
{
    const char *name = strchr(nested, '.') + 1;
    *out = aws_lookup(settings, "bucket", bucket, name);
    *out = *out ? *out : aws_setting(settings, variable, nested);
    if (*out && (text_has_control(*out) || strchr(*out, ' ')))
        return fail(CKPT_EINVAL, "%s (or %s) must be one word", variable, name);
    return CKPT_OK;
}

static int check_encryption(struct s3_options *options)
{
    static const char *const kinds[] = {"AES256", KMS, KMS ":dsse"};
    const char *given = options->encryption ? options->encryption : options->kms_key ? KMS : NULL;
    options->encryption = NULL;
    if (!given)
        return CKPT_OK;
    for (size_t i = 0; i < COUNT_OF(kinds); i++)
        if (strcasecmp(given, kinds[i]) == 0)
            options->encryption = kinds[i];
    if (!options->encryption)
        return fail(CKPT_EINVAL,
                    "AWS_SERVER_SIDE_ENCRYPTION (or server_side_encryption) is '%s', not AES256, "
                    "aws:kms or aws:kms:dsse",
                    given);
    if (options->kms_key && !text_starts_with(options->encryption, KMS))
        return fail(CKPT_EINVAL, "a KMS key (AWS_SSE_KMS_KEY_ID or sse_kms_key_id) needs the "
                                 "encryption aws:kms, not AES256");
    return CKPT_OK;
}

/* Other servers name classes of their own, so any name but these is theirs to judge. */
static int check_storage_class(const char *name)
{
    if (!name || (strcasecmp(name, "GLACIER") != 0 && strcasecmp(name, "DEEP_ARCHIVE") != 0))
        return CKPT_OK;
    return fail(CKPT_EINVAL,
                "objects of the storage class %s cannot be read until they are restored: set "
                "AWS_STORAGE_CLASS (or storage_class) to another, such as GLACIER_IR",
                name);
}

static int check_payer(const char **payer)
{
    if (!*payer || strcasecmp(*payer, "false") == 0)
        *payer = NULL;
    else if (strcasecmp(*payer, "requester") == 0 || aws_is_true(*payer))
        *payer = "requester";
    else
        return fail(CKPT_EINVAL,
                    "AWS_REQUEST_PAYER (or request_payer) is '%s', not requester or false", *payer);
    return CKPT_OK;
}

int s3_options_read(struct s3_options *out, const struct aws_settings *settings, const char *bucket)
{
    TRY(read_word(&out->encryption, settings, bucket, "AWS_SERVER_SIDE_ENCRYPTION",
                  "s3.server_side_encryption"));
    TRY(read_word(&out->kms_key, settings, bucket, "AWS_SSE_KMS_KEY_ID", "s3.sse_kms_key_id"));
    TRY(read_word(&out->storage_class, settings, bucket, "AWS_STORAGE_CLASS", "s3.storage_class"));
    TRY(read_word(&out->payer, settings, bucket, "AWS_REQUEST_PAYER", "s3.request_payer"));
    if (aws_lookup(settings, "bucket", bucket, "server_side_encryption") &&
        strcasecmp(out->encryption, "AES256") == 0) /* a key for all buckets is not for this one */
        out->kms_key = aws_lookup(settings, "bucket", bucket, "sse_kms_key_id");
    TRY(check_encryption(out));
    TRY(check_storage_class(out->storage_class));
    return check_payer(&out->payer);
}
