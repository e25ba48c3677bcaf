// Follows some #include lines, as C and as C++. It uses each kind of macro, and links to a call.

typedef char slices_are_aligned[__alignof__(ringbell_slice) == 16 ? 1 : -1];

int main(void)
{
    uint64_t flags = RINGBELL_SIGNAL | RINGBELL_IMMEDIATE(-1);
    ringbell_result result = ringbell_send(NULL, NULL, 0, flags);
    return result != RINGBELL_NULL_POINTER || ringbell_version() != RINGBELL_VERSION;
}
