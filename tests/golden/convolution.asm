COUNTER c0, period=4, start=0
COUNTER c1, period=4, start=0
COUNTER c2, period=6, start=0
COUNTER c3, period=6, start=0
COUNTER c4, period=8, start=0
COUNTER c5, period=8, start=0
COUNTER c6, period=8, start=0
COUNTER c7, period=8, start=0
COUNTER c8, period=6, start=0
COUNTER c9, period=6, start=0
COUNTER c10, period=8, start=0
COUNTER c11, period=8, start=0
COUNTER c12, period=1, start=0
COUNTER c13, period=1, start=0

QUEUE core=0, context=0, engine='host'
  # 'x'
  WRITE dst=shared.int8(core=0, base=0, shape=[1, 4, 6, 6], strides=[144, 36, 6, 1], at=[d0, d1, d2, d3], size=[1, 4, 6, 6]), slot=0, scale=0.007843137718737125, zero=-1, waits=[c1 >= 0, c8 >= 0, c9 >= 0], signals=[c0(4)]

QUEUE core=0, context=0, engine='matrix'
  # 'conv0'
  MATMUL dst=register.int32(core=0, base=0, shape=[1, 6, 6, 8], strides=[1152, 192, 32, 4], at=[0, d0, d1, d2], size=[6, 6, 8]), x=shared.int8(core=0, base=864, shape=[1, 6, 6, 4], strides=[144, 24, 4, 1], at=[0, d0+d2-1, d1+d3-1, d4], size=[6, 6, 3, 3, 4], fill=-1), w=shared.int8(core=0, base=576, shape=[1, 8, 3, 3, 4], strides=[288, 36, 12, 4, 1], at=[0, d0, d1, d2, d3], size=[8, 3, 3, 4]), groups=0, depth=3, reuse=36, waits=[c2 >= 6, c4 >= 8, c13 >= 0], signals=[c3(6), c5(8), c12(1)], layer=2

QUEUE core=0, context=0, engine='store'
  # 'conv0#2'
  COPY dst=shared.int8(core=0, base=864, shape=[1, 6, 6, 4], strides=[144, 24, 4, 1], at=[0, d0, d1, d2], size=[6, 6, 4]), src=shared.int8(core=0, base=0, shape=[1, 4, 6, 6], strides=[144, 36, 6, 1], at=[0, d2, d0, d1], size=[6, 6, 4]), waits=[c0 >= 4, c3 >= 0, c11 >= 0], signals=[c1(4), c2(6)], layer=1
  # 'relu1'
  COPY dst=shared.int16(core=0, base=576, shape=[1, 8, 6, 6], strides=[576, 72, 12, 2], at=[0, d0, d1, d2], size=[8, 6, 6]), src=shared.int16(core=0, base=0, shape=[1, 6, 6, 8], strides=[576, 96, 16, 2], at=[0, d1, d2, d0], size=[8, 6, 6]), waits=[c8 >= 6, c11 >= 0, c4 >= 8, c5 >= 8, c3 >= 6, c6 >= 8, c7 >= 8], signals=[c9(6), c10(8)], layer=3

QUEUE core=0, context=0, engine='vector'
  # 'conv0'
  RESCALE dst=shared.int16(core=0, base=0, shape=[1, 6, 6, 8], strides=[576, 96, 16, 2], at=[0, d0, d1, d2], size=[6, 6, 8]), src=register.int32(core=0, base=0, shape=[1, 6, 6, 8], strides=[1152, 192, 32, 4], at=[0, d0, d1, d2], size=[6, 6, 8]), bias=shared.int32(core=0, base=1008, shape=[8], strides=[4], at=[d2], size=[6, 6, 8]), multiplier=1086440452, shift=34, zero=0, low=0, high=32767, rounding='up', waits=[c6 >= 8, c9 >= 0, c12 >= 1, c1 >= 4, c0 >= 4], signals=[c7(8), c8(6), c13(1)], layer=2

QUEUE core=0, context=1, engine='host'
  # 'relu1'
  READ src=shared.int16(core=0, base=576, shape=[1, 8, 6, 6], strides=[576, 72, 12, 2], at=[d0, d1, d2, d3], size=[1, 8, 6, 6]), slot=1, scale=0.00048828125, waits=[c10 >= 8], signals=[c11(8)], layer=3

QUEUE core=0, context=7, engine='load'
  # 'conv0'
  COPY dst=shared.int32(core=0, base=1008, shape=[8], strides=[4], at=[d0], size=[8]), src=global.int32(base=288, shape=[8], strides=[4], at=[d0], size=[8]), waits=[c7 >= 0, c10 >= 0, c11 >= 0], signals=[c6(8)], layer=2
  COPY dst=shared.int8(core=0, base=576, shape=[1, 8, 3, 3, 4], strides=[288, 36, 12, 4, 1], at=[d0, d1, d2, d3, d4], size=[1, 8, 3, 3, 4]), src=global.int8(base=0, shape=[1, 8, 3, 3, 4], strides=[288, 36, 12, 4, 1], at=[d0, d1, d2, d3, d4], size=[1, 8, 3, 3, 4]), waits=[c5 >= 0, c10 >= 0, c11 >= 0], signals=[c4(8)], layer=2
