/* Each is taken from the config file's [bucket NAME], so that a store and its mirror can differ;
 * else from a variable; else from the profile; else from [DEFAULT]. In a file it may stand in an s3
 * block or not. */
#include "backends/s3/options.h"

#include "base/error.h"
#include "base/text.h"

#include <string.h>
#include <strings.h>

#define KMS "aws:kms"

#define BLOCK "s3."

static const char *const names[] = {"server_side_encryption", "sse_kms_key_id", "storage_class",
                                    "request_payer"};

/* Its name, with or without the s3 block, if it is a setting in this bucket's section. */
static const char *name_in_section(const struct aws_entry *entry, const char *bucket)
{
    const char *section = entry->section;
    section += text_starts_with(section, "s3://") ? strlen("s3://") : 0;
    if (strcasecmp(entry->kind, "bucket") != 0 || strcmp(section, bucket) != 0 || !*entry->value)
        return NULL;
    return entry->name + (strncasecmp(entry->name, BLOCK, strlen(BLOCK)) == 0 ? strlen(BLOCK) : 0);
}

/* A misspelt name would leave objects unencrypted. */
static int check_section(const struct aws_settings *settings, const char *bucket)
{
    VEC_EACH (entry, &settings->entries) {
        const char *name = name_in_section(entry, bucket);
        bool is_known = !name;
        for (size_t i = 0; !is_known && i < COUNT_OF(names); i++)
            is_known = strcasecmp(name, names[i]) == 0;
        if (!is_known)
            return fail(CKPT_EINVAL, "[bucket %s] has '%.100s', which is not %s, %s, %s or %s",
                        bucket, name, names[0], names[1], names[2], names[3]);
    }
    return CKPT_OK;
}

static const char *find_in_section(const struct aws_settings *settings, const char *bucket,
                                   const char *wanted)
{
    const char *value = NULL;
    VEC_EACH (entry, &settings->entries) {
        const char *name = name_in_section(entry, bucket);
        value = name && strcasecmp(name, wanted) == 0 ? entry->value : value;
    }
    return value;
}

static int read_word(const char **out, const struct aws_settings *settings, const char *bucket,
                     const char *variable, const char *nested)
{
    const char *name = nested + strlen(BLOCK);
    const char *found[] = {
        find_in_section(settings, bucket, name), aws_setting(settings, variable, nested),
        aws_setting(settings, variable, name), aws_lookup(settings, "DEFAULT", "", nested),
        aws_lookup(settings, "DEFAULT", "", name)};
    *out = NULL;
    for (size_t i = 0; !*out && i < COUNT_OF(found); i++)
        *out = found[i];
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
    TRY(check_section(settings, bucket));
    TRY(read_word(&out->encryption, settings, bucket, "AWS_SERVER_SIDE_ENCRYPTION",
                  "s3.server_side_encryption"));
    TRY(read_word(&out->kms_key, settings, bucket, "AWS_SSE_KMS_KEY_ID", "s3.sse_kms_key_id"));
    TRY(read_word(&out->storage_class, settings, bucket, "AWS_STORAGE_CLASS", "s3.storage_class"));
    TRY(read_word(&out->payer, settings, bucket, "AWS_REQUEST_PAYER", "s3.request_payer"));
    const char *own_kind = find_in_section(settings, bucket, "server_side_encryption");
    const char *own_key = find_in_section(settings, bucket, "sse_kms_key_id");
    /* What is said of all buckets yields where it contradicts this one's section. */
    if (out->encryption && strcasecmp(out->encryption, "AES256") == 0 && (own_kind || own_key)) {
        out->encryption = own_kind;
        out->kms_key = own_key;
    }
    TRY(check_encryption(out));
    TRY(check_storage_class(out->storage_class));
    return check_payer(&out->payer);
}
