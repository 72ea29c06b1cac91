PARTS := $(shell seq $(COUNT))

sum: $(PARTS:%=part%.o)
	{ for n in $(PARTS); do echo "int part$$n(void);"; done; \
	  echo 'int printf(const char *, ...); int main(void) { long sum = 0;'; \
	  for n in $(PARTS); do echo "sum += part$$n();"; done; \
	  echo 'return !printf("%ld\\n", sum); }'; } | $(CC) -o $@ $^ -x c -

part%.o: part.c
	$(CC) -O2 -c -DNAME=part$* -DSEED=$* -o $@ $<
	printf . >>progress
