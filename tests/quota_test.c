/* The CPU quota of a container, from files that are laid out as the system's are. */
#include "base/os.h"
#include "support.h"

#include <ftw.h>
#include <stdlib.h>
#include <sys/stat.h>

#define GROUPS "proc/self/cgroup"
#define V1 "sys/fs/cgroup/cpu/"
#define V2 "sys/fs/cgroup/"

static char root[64];

static int make_root(void **state) {
    (void)state;
    snprintf(root, sizeof root, "/tmp/moth-quota-XXXXXX");
    return !mkdtemp(root);
}

static int remove_entry(const char *path, const struct stat *status, int kind, struct FTW *place) {
    (void)status, (void)kind, (void)place;
    return remove(path);
}

static int remove_root(void **state) {
    (void)state;
    return nftw(root, remove_entry, 8, FTW_DEPTH | FTW_PHYS);
}

static void put(const char *name, const char *text) {
    char path[PATH_MAX];
    snprintf(path, sizeof path, "%s/%s", root, name);
    for (char *slash = path + strlen(root); (slash = strchr(slash + 1, '/')); *slash = '/') {
        *slash = '\0';
        mkdir(path, 0700);
    }
    FILE *made = fopen(path, "w");
    assert_true(made && fputs(text, made) >= 0 && fclose(made) == 0);
}

static void takes_the_least_of_a_group_and_its_ancestors(void **state) {
    (void)state;
    put(GROUPS, "0::/pods/one:two\n");
    put(V2 "pods/one:two/cpu.max", "max 100000\n");
    put(V2 "pods/other/cpu.max", "100000 100000\n");
    assert_int_equal(os_quota(root), INT_MAX);
    put(V2 "pods/one:two/cpu.max", "400000 100000\n");
    assert_int_equal(os_quota(root), 4);
    put(V2 "cpu.max", "800000 100000\n");
    put(V2 "pods/cpu.max", "125000 50000\n");
    assert_int_equal(os_quota(root), 3);
    put(GROUPS, "0::/\n");
    assert_int_equal(os_quota(root), 8);
    put(V2 "cpu.max", "1000 100000\n");
    assert_int_equal(os_quota(root), 1);
}

static void reads_the_cpu_controller_of_version_1(void **state) {
    (void)state;
    put(GROUPS, "5:cpuset:/other\n4:cpuacct,cpu:/docker/abc\n1:name=systemd:/other\n0::/\n");
    put(V1 "other/cpu.cfs_quota_us", "100000\n");
    put(V1 "other/cpu.cfs_period_us", "100000\n");
    put(V1 "cpu.cfs_quota_us", "-1\n");
    put(V1 "cpu.cfs_period_us", "100000\n");
    assert_int_equal(os_quota(root), INT_MAX);
    put(V1 "cpu.cfs_quota_us", "600000\n"); /* the container's own group, mounted as the top one */
    assert_int_equal(os_quota(root), 6);
    put(V1 "docker/abc/cpu.cfs_quota_us", "30000\n");
    put(V1 "docker/abc/cpu.cfs_period_us", "20000\n");
    assert_int_equal(os_quota(root), 2);
}

static void ignores_what_is_missing_or_malformed(void **state) {
    (void)state;
    assert_int_equal(os_quota(root), INT_MAX);
    put(GROUPS, "nonsense\n\n1:cpu\n0::/");
    const char *const texts[] = {"", "100000", "100000 0", "0 100000", "-5 -5", "99999999999999999999 1"};
    for (int i = 0; i < COUNT(texts); i++) {
        put(V2 "cpu.max", texts[i]);
        assert_int_equal(os_quota(root), INT_MAX);
    }
}

#define ROOTED_TEST(test) cmocka_unit_test_setup_teardown(test, make_root, remove_root)

int main(void) {
    const struct CMUnitTest tests[] = {
        ROOTED_TEST(takes_the_least_of_a_group_and_its_ancestors),
        ROOTED_TEST(reads_the_cpu_controller_of_version_1),
        ROOTED_TEST(ignores_what_is_missing_or_malformed),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
