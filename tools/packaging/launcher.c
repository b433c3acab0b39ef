/* The library that PyInstaller's bootloader loads in place of libpython; see agentenv.spec.
 *
 * It replaces the process with the bundled Python executable, and passes that the directory of the
 * unpacked files, the path of the single binary, and the original arguments.
 */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <err.h>
#include <libgen.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

/* glibc calls a constructor with the arguments of main(). */
__attribute__((constructor)) static void exec_python(int argc, char **argv) {
    Dl_info library;
    if (!dladdr(exec_python, &library)) errx(1, "cannot locate the unpacked files");
    char *directory = dirname(strdupa(library.dli_fname));
    char *binary = realpath("/proc/self/exe", NULL), *python;
    if (!binary || asprintf(&python, "%s/bin/agentenv", directory) < 0)
        err(1, "cannot locate the executable");

    char *prefix[] = {python, "-B", "-X", "utf8", "-m", "agentenv_bootstrap", directory, binary};
    size_t prefix_count = sizeof prefix / sizeof *prefix;
    char *arguments[prefix_count + argc];
    memcpy(arguments, prefix, sizeof prefix);
    memcpy(arguments + prefix_count, argv + 1, argc * sizeof *argv); /* Includes the final NULL. */
    execv(python, arguments);
    err(1, "cannot execute %s", python);
}
