"""Random damage to the bytes of a file."""


def mutated(data, chance, start=0, stop=None):
    data = bytearray(data)
    for _ in range(chance.choice([1, 1, 2, 8])):
        at = chance.randrange(start, min(stop or len(data), len(data)))
        data[at] = chance.choice(
            [0, 255, 128, data[at] ^ 1 << chance.randrange(8), chance.randrange(256)]
        )
    return bytes(data)


def reshaped(data, chance):
    data, at = mutated(data, chance), chance.randrange(len(data))
    return chance.choice([data, data, data[:at], data[:at] + data[at + 5 :], data + data[at:]])
