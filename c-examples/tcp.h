// Meeting a peer over TCP, to swap addresses and keys. It needs _POSIX_C_SOURCE 200809L.
#ifndef TCP_H
#define TCP_H

#include "example.h"
#include <errno.h>
#include <netdb.h>
#include <string.h>
#include <sys/socket.h>

static inline int checked(const char *what, int result)
{
    if (result < 0)
        fail(what, strerror(errno));
    return result;
}

static inline int meet(bool listens, const char *host, const char *port)
{
    struct addrinfo wanted = {.ai_socktype = SOCK_STREAM}, *place;
    int error = getaddrinfo(host, port, &wanted, &place);
    if (error)
        fail(host, gai_strerror(error));
    int stream = checked("socket", socket(place->ai_family, SOCK_STREAM, 0));
    if (listens) {
        char bound[8] = "?";
        checked("bind", bind(stream, place->ai_addr, place->ai_addrlen));
        checked("listen", listen(stream, 1));
        checked("getsockname", getsockname(stream, place->ai_addr, &place->ai_addrlen));
        getnameinfo(place->ai_addr, place->ai_addrlen, NULL, 0, bound, sizeof bound, NI_NUMERICSERV);
        printf("listening on port %s\n", bound);
        fflush(stdout);
        stream = checked("accept", accept(stream, NULL, NULL));
    } else {
        checked("connect", connect(stream, place->ai_addr, place->ai_addrlen));
    }
    freeaddrinfo(place);
    return stream;
}

#endif
