/* One text, as the AWS config and credentials files, and as the JSON that gives credentials. The
 * settings are only looked up: none is followed to a program, a file or a server. */
#include "backends/s3/options.h"
#include "backends/s3/providers.h"
#include "base/text.h"
#include "tests/fuzz/harness/fuzz.h"

#include <stdio.h>
#include <sys/mman.h>
#include <unistd.h>

static void seed(struct buffer_list *seeds)
{
    seeds_add_text(seeds, "\xef\xbb\xbf[default]\r\nregion = cn-north-1 ; why\r\ns3 =\r\n"
                          "  addressing_style = virtual\r\nuse_fips_endpoint: true\r\n");
    seeds_add_text(seeds,
                   "# a note\n[profile \"default\"]\nservices = s\ncredential_process = a #\n"
                   "[services s]\ns3 =\n endpoint_url = http://localhost:9000/a/\n");
    seeds_add_text(seeds, "[DEFAULT]\nregion = eusc-de-east-1\ns3 =\n sse_kms_key_id = k\n"
                          " request_payer = true\n[default]\n[bucket bucket]\n"
                          "storage_class = GLACIER_IR\nserver_side_encryption = aes256\n");
    seeds_add_text(seeds, "{\"Version\": 1, \"AccessKeyId\": \"i\", \"SecretAccessKey\": \"s\", "
                          "\"SessionToken\": \"t\", \"Token\": \"t\", "
                          "\"Expiration\": \"2030-01-02T03:04:05.6+01:00\"}");
}

static int choose_endpoint(struct aws_settings *settings)
{
    VEC_EACH (entry, &settings->entries)
        require(!strpbrk(entry->name, "\r\n") && !strpbrk(entry->value, "\r\n"));
    struct aws_region region;
    struct aws_endpoint endpoint;
    TRY(aws_region_choose(&region, settings));
    TRY(aws_endpoint_of_bucket(&endpoint, &settings->arena, settings, "bucket", &region));
    require(!text_has_control(endpoint.host) && !strchr(endpoint.host, '/'));
    return CKPT_OK;
}

/* They go into headers. */
static int read_options(const struct aws_settings *settings)
{
    struct s3_options options;
    TRY(s3_options_read(&options, settings, "bucket"));
    const char *const values[] = {options.encryption, options.kms_key, options.storage_class,
                                  options.payer};
    for (size_t i = 0; i < COUNT_OF(values); i++)
        require(!values[i] || (*values[i] && !text_has_control(values[i])));
    require(!options.kms_key ||
            (options.encryption && text_starts_with(options.encryption, "aws:kms")));
    return CKPT_OK;
}

static bool check_files(ckpt_bytes input)
{
    char path[32];
    int fd = memfd_create("aws", MFD_CLOEXEC);
    require(fd >= 0 && write(fd, input.data, input.size) == (ssize_t)input.size);
    snprintf(path, sizeof path, "/proc/self/fd/%d", fd);
    struct aws_entry variables[] = {{"env", "", "AWS_CONFIG_FILE", path},
                                    {"env", "", "AWS_SHARED_CREDENTIALS_FILE", path}};
    struct aws_settings settings, environment = {.entries = {variables, COUNT_OF(variables), 0}};
    bool valid = aws_settings_load(&settings, &environment) == CKPT_OK &&
                 choose_endpoint(&settings) == CKPT_OK && read_options(&settings) == CKPT_OK;
    aws_settings_free(&settings);
    close(fd);
    return valid;
}

/* The id and the token go into headers. */
static bool check_json(ckpt_bytes input, bool is_process)
{
    struct aws_keys keys;
    struct buffer json = {.data = (uint8_t *)input.data, .size = input.size};
    if (aws_keys_from_json(&keys, &json, is_process) != CKPT_OK)
        return false;
    require(*keys.id && *keys.secret && !text_has_control(keys.id) &&
            !text_has_control(keys.token));
    return true;
}

static bool run(ckpt_bytes input)
{
    bool valid = check_files(input);
    valid |= check_json(input, true);
    valid |= check_json(input, false);
    return valid;
}

const struct fuzz_target fuzz_aws = {"aws", seed, run};
