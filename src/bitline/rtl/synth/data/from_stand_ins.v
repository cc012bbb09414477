// For Yosys's techmap: what takes the place of each cell of stand_ins.v, once the LUTs are mapped.

module multiplier #(parameter [1:0] _TECHMAP_CONSTVAL_SIGNED_ = 0) (
  input [17:0] A, B,
  input [1:0] SIGNED,
  output [35:0] Y
);
  \$__MUL18X18 #(
    .A_SIGNED(_TECHMAP_CONSTVAL_SIGNED_[0]), .B_SIGNED(_TECHMAP_CONSTVAL_SIGNED_[1])
  ) _TECHMAP_REPLACE_ (.A(A), .B(B), .Y(Y));
endmodule

module read_delay(input A, output Y);
  assign Y = A;
endmodule
