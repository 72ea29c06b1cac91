java Primes.java "$@"
