/* A program that can be linked statically. */
int main(void)
{
}
