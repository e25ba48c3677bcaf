// Usage: nvrtc HEADER KERNELS. Compiles the kernels with NVRTC, which is given that header and no other.
#include <nvrtc.h>
#include <stdio.h>
#include <stdlib.h>

static const char *text_of(const char *path)
{
    char *text = NULL;
    size_t size = 0;
    FILE *file = fopen(path, "r");
    if (!file || getdelim(&text, &size, 0, file) < 0) {
        perror(path);
        exit(1);
    }
    return text;
}

int main(int count, char **arguments)
{
    if (count != 3)
        return 2;
    const char *header = text_of(arguments[1]), *name = "ringbell_device.cuh", *option = "-arch=sm_90";
    nvrtcProgram program;
    if (nvrtcCreateProgram(&program, text_of(arguments[2]), arguments[2], 1, &header, &name))
        return 1;
    size_t log_size = 0, code_size = 0;
    nvrtcResult result = nvrtcCompileProgram(program, 1, &option);
    nvrtcGetProgramLogSize(program, &log_size);
    char *log = calloc(1, log_size + 1);
    nvrtcGetProgramLog(program, log);
    fputs(log, stderr);
    nvrtcGetCUBINSize(program, &code_size);
    return result || *log || code_size == 0;
}
