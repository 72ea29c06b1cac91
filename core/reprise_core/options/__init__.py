"""The options, by subject. One declaration makes a key, a variable and maybe a flag."""
