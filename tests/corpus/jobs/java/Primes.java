import java.io.FileWriter;
import java.io.PrintWriter;
import java.math.BigInteger;
import java.util.Random;
import java.util.stream.IntStream;

/** Finds large primes on a thread pool, which keeps the compiler and the collector busy. */
public class Primes {
    public static void main(String[] args) throws Exception {
        try (var out = new PrintWriter(new FileWriter("primes.txt"), true)) {
            for (int round = 0; round < 150 * Integer.parseInt(args[0]); round++) {
                var primes = IntStream.range(4 * round, 4 * round + 4)
                        .parallel()
                        .mapToObj(seed -> new BigInteger(768, new Random(seed)).nextProbablePrime())
                        .toList();
                primes.forEach(out::println);
                System.out.println(round + " " + primes.hashCode());
            }
        }
    }
}
