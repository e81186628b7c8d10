/* AWS's files, endpoints and addresses. Nothing here sends a request. */
#include "backends/s3/checksum.h"
#include "backends/s3/endpoint.h"
#include "backends/s3/xml.h"
#include "tests/backends/objects.h"
#include "tests/support/minio.h"

#include <openssl/evp.h>
#include <stdlib.h>

static struct aws_settings settings;

static void forget(void)
{
    aws_settings_free(&settings);
}

TestSuite(s3_settings, .init = minio_forget_aws, .fini = forget);

static void write_file(const char *variable, const char *text)
{
    scratch_write(scratch_path(variable), text, strlen(text));
    setenv(variable, scratch_path(variable), 1);
}

static int load(const char *config)
{
    write_file("AWS_CONFIG_FILE", config);
    forget();
    return aws_settings_load(&settings, NULL);
}

static const char *value(const char *profile, const char *name)
{
    const char *found = aws_lookup(&settings, "profile", profile, name);
    return found ? found : "unset";
}

static const char *url_of(const char *bucket, const char *config)
{
    struct aws_region region;
    struct aws_endpoint endpoint;
    expect_ok(load(config));
    expect_ok(aws_region_choose(&region, &settings));
    expect_ok(aws_endpoint_of_bucket(&endpoint, &settings.arena, &settings, bucket, &region));
    return scratch_format("%s://%s%s", endpoint.scheme, endpoint.host, endpoint.path);
}

Test(s3_settings, a_file_is_read_as_people_write_it)
{
    expect_ok(load("\xef\xbb\xbf; note\r\n"
                   "[ default ] # usual\r\n"
                   "  Region = eu-west-1  ; Dublin\r\n"
                   "  secret: a#b;c=d\r\n"
                   "  s3 = # more below\r\n"
                   "\r\n"
                   "    # style\r\n"
                   "    addressing_style = path\r\n"
                   "  output = json\r"
                   "[profile  'two words']\n"
                   "s3 =\n"
                   "\tregion = nested\n"
                   "[work]\n"
                   "region = lost"));
    cr_assert_str_eq(value("default", "region"), "eu-west-1");
    cr_assert_str_eq(value("default", "secret"), "a#b;c=d");
    cr_assert_str_eq(value("default", "s3.addressing_style"), "path");
    cr_assert_str_eq(value("default", "output"), "json");
    cr_assert_str_eq(value("two words", "s3.region"), "nested");
    cr_assert_str_eq(value("two words", "region"), "unset");
    cr_assert_not(aws_has_profile(&settings, "work"));
}

Test(s3_settings, long_lines_and_names_are_kept_whole)
{
    const char *name = scratch_format("%0200d", 1), *token = scratch_format("%05000d", 2);
    expect_ok(load(scratch_format("[profile %s]\ntoken = %s\n", name, token)));
    cr_assert_str_eq(value(name, "token"), token);
}

Test(s3_settings, the_credentials_file_wins_over_the_config_file)
{
    write_file("AWS_SHARED_CREDENTIALS_FILE", "[team]\nkey = new\n");
    expect_ok(load("[profile team]\nkey = old\nregion = kept\n"));
    cr_assert_str_eq(value("team", "key"), "new");
    cr_assert_str_eq(value("team", "region"), "kept");
}

Test(s3_settings, a_bad_file_is_named_by_its_line_and_not_quoted)
{
    expect_error(load("[default]\r\n\r\nhunter2\r\n"), CKPT_EINVAL, "CONFIG_FILE, line 3");
    cr_assert_null(strstr(ckpt_error_message(), "hunter2"));
    expect_error(load("key = 1\n"), CKPT_EINVAL, "before any [section]");
    expect_error(load("[default\n"), CKPT_EINVAL, "']'");
    setenv("AWS_PROFILE", "typo", 1);
    expect_error(load("[default]\n"), CKPT_EINVAL, "no AWS profile 'typo'");

    char *text;
    scratch_write(scratch_path("wide"), "\xff\xfe[\0a\0]\0", 8);
    expect_error(aws_read_file(&text, &settings.arena, scratch_path("wide")), CKPT_EINVAL,
                 "UTF-16");
    expect_error(aws_read_file(&text, &settings.arena, "/dev/zero"), CKPT_ELIMIT, "16 MiB");
}

Test(s3_settings, aws_hosts_follow_the_region_and_the_bucket)
{
    cr_assert_str_eq(url_of("runs", ""), "https://runs.s3.us-east-1.amazonaws.com");
    cr_assert_str_eq(url_of("my.runs", ""), "https://s3.us-east-1.amazonaws.com/my.runs");
    cr_assert_str_eq(url_of("runs", "[default]\nregion=cn-north-1\ns3=\n addressing_style=path"),
                     "https://s3.cn-north-1.amazonaws.com.cn/runs");
    setenv("AWS_DEFAULT_REGION", "us-west-1", 1);
    setenv("AWS_REGION", "us-west-2", 1);
    cr_assert_str_eq(
        url_of("runs", "[default]\nuse_fips_endpoint=true\nuse_dualstack_endpoint=True"),
        "https://runs.s3-fips.dualstack.us-west-2.amazonaws.com");
}

Test(s3_settings, endpoint_overrides_rank_as_in_botocore)
{
    const char *profile = "[default]\nendpoint_url = http://localhost:80/base/\nservices = lab\n";
    const char *both =
        scratch_format("%s[services lab]\ns3 =\n endpoint_url = https://[::1]:2\n", profile);
    cr_assert_str_eq(url_of("runs", profile), "http://localhost/base/runs");
    cr_assert_str_eq(url_of("runs", both), "https://[::1]:2/runs");
    setenv("AWS_ENDPOINT_URL", "HTTP://localhost:3", 1);
    cr_assert_str_eq(url_of("runs", both), "http://localhost:3/runs");
    setenv("AWS_ENDPOINT_URL_S3", "http://localhost:4", 1);
    cr_assert_str_eq(url_of("runs", both), "http://localhost:4/runs");
    setenv("AWS_IGNORE_CONFIGURED_ENDPOINT_URLS", "true", 1);
    cr_assert_str_eq(url_of("runs", both), "https://runs.s3.us-east-1.amazonaws.com");
}

Test(s3_settings, a_bad_address_or_setting_is_refused_at_open)
{
    struct storage *io;
    setenv("AWS_ENDPOINT_URL", "localhost:9000", 1);
    expect_error(storage_open(&io, "s3://", 0), CKPT_EINVAL, "s3://BUCKET/PREFIX");
    expect_error(storage_open(&io, "s3://a bucket/x", 0), CKPT_EINVAL, "name of a bucket");
    expect_error(storage_open(&io, "s3://runs/a/../b", 0), CKPT_EINVAL, "'..'");
    expect_error(storage_open(&io, "s3://fast--az1--x-s3", 0), CKPT_EUNSUPPORTED, "directory");
    expect_error(storage_open(&io, "s3://me:hunter2/x@runs", 0), CKPT_EINVAL, "holds no keys");
    cr_assert_null(strstr(ckpt_error_message(), "hunter2"));
    expect_error(storage_open(&io, "s3://runs", 0), CKPT_EINVAL, "https://HOST");
    setenv("AWS_ENDPOINT_URL", "http://me:hunter2@localhost", 1);
    expect_error(storage_open(&io, "s3://runs", 0), CKPT_EINVAL, "no user, password");
    cr_assert_null(strstr(ckpt_error_message(), "hunter2"));
    setenv("AWS_REGION", "us east", 1);
    expect_error(storage_open(&io, "s3://runs", 0), CKPT_EINVAL, "not an AWS region");
}

Test(s3_settings, times_are_read_in_any_zone)
{
    const char *const same[] = {"2001-09-09T01:46:40Z", "2001-09-09T01:46:40.123Z",
                                "2001-09-09T03:16:40+01:30", "2001-09-08 18:46:40-0700",
                                "2001-09-09T01:46:40UTC"};
    for (size_t i = 0; i < COUNT_OF(same); i++)
        cr_assert_eq(aws_parse_time(same[i]), 1000000000000, "%s", same[i]);
    cr_assert_eq(aws_parse_time("tomorrow"), 0);
}

Test(s3_settings, xml_with_entities_of_its_own_is_not_a_reply)
{
    struct buffer text = {0};
    const struct xml_node *root;
    buffer_printf(&text, " \n<?xml version='1.0'?><a><b>1 &amp; 2</b><c/><b/></a>");
    expect_ok(xml_parse(&root, &settings.arena, &text));
    cr_assert_str_eq(xml_text(root, "b"), "1 & 2");
    cr_assert_str_eq(xml_next(xml_child(root, "b"))->text, "");
    text.size = 0;
    buffer_printf(&text, "<!DOCTYPE a [<!ENTITY e 'x'>]><a>&e;</a>");
    expect_ok(xml_parse(&root, &settings.arena, &text));
    cr_assert_null(root);
    buffer_free(&text);
}

Test(s3_settings, the_sections_of_a_file_inherit_from_its_default_section)
{
    write_file("AWS_SHARED_CREDENTIALS_FILE", "[both]\n[DEFAULT]\nkey = credentials\n[apart]\n");
    expect_ok(load("[profile early]\n"
                   "[DEFAULT]\nregion = shared\nkey = config\ns3 =\n a = 1\n b = 2\n"
                   "[profile own]\nregion =\ns3 =\n a = 3\n"
                   "[profile both]\nkey = own\n"));
    cr_assert_str_eq(value("early", "region"), "shared");
    cr_assert_str_eq(value("early", "key"), "config");
    cr_assert_str_eq(value("early", "s3.b"), "2");
    cr_assert_str_eq(value("own", "region"), "unset");
    cr_assert_str_eq(value("own", "s3.a"), "3");
    cr_assert_str_eq(value("own", "s3.b"), "unset");
    cr_assert_str_eq(value("both", "key"), "credentials");
    cr_assert_str_eq(value("apart", "region"), "unset");
    cr_assert_str_eq(value("default", "region"), "unset");
    cr_assert_not(aws_has_profile(&settings, "DEFAULT"));
}

Test(s3_settings, variables_in_the_paths_of_the_files_are_expanded)
{
    write_file("KEYS", "[default]\nkey = found\n");
    setenv("AWS_SHARED_CREDENTIALS_FILE", "${KEYS}", 1);
    expect_ok(load(""));
    cr_assert_str_eq(value("default", "key"), "found");
}

Test(s3_settings, a_region_is_reached_in_the_domain_of_its_partition)
{
    cr_assert_str_eq(url_of("b-1", "[default]\nregion = eusc-de-east-1"),
                     "https://b-1.s3.eusc-de-east-1.amazonaws.eu");
    cr_assert_str_eq(url_of("b-1", "[default]\nregion = us-isob-east-1"),
                     "https://b-1.s3.us-isob-east-1.sc2s.sgov.gov");
}

Test(s3_settings, checksums_have_their_published_values)
{
    const ckpt_bytes digits[] = {{"1", 1}, {0}, {"23456789", 8}};
    struct s3_checksum sum;
    checksum_crc(&sum, digits, COUNT_OF(digits));
    cr_assert_str_eq(sum.base64, "4waSgw==");
    checksum_portable(&sum, digits, COUNT_OF(digits));
    cr_assert_str_eq(sum.base64, "JfnnlDI7RTiF9RgfG2JNCw==");
    cr_assert(EVP_default_properties_enable_fips(NULL, 1));
    checksum_portable(&sum, digits, COUNT_OF(digits));
    cr_assert_str_eq(sum.header, CHECKSUM_CRC_HEADER);
    cr_assert_str_eq(sum.base64, "4waSgw==");
}
