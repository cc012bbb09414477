// For Yosys's techmap: a short signed factor goes to the top of a multiplier's input. The zeros
// below it need no wires, as copies of its sign would, and wires are scarce around multipliers.
module product #(
  parameter A_SIGNED = 0, B_SIGNED = 0, A_WIDTH = 18, B_WIDTH = 18, Y_WIDTH = 36,
  parameter _TECHMAP_BITS_CONNMAP_ = 1, _TECHMAP_CONNMAP_A_ = 0, _TECHMAP_CONNMAP_B_ = 0
) (
  input [17:0] A, B,
  output [Y_WIDTH-1:0] Y
);
  localparam BITS = _TECHMAP_BITS_CONNMAP_;  // of the number that names the net of each bit

  function integer copies_of_sign(input [18*BITS-1:0] nets);
    integer n;
    begin
      copies_of_sign = 17;
      for (n = 0; n < 17; n = n + 1)
        if (nets[BITS*n +: BITS] != nets[BITS*17 +: BITS]) copies_of_sign = 16 - n;
    end
  endfunction

  localparam A_SHIFT = A_SIGNED ? copies_of_sign(_TECHMAP_CONNMAP_A_) : 0;
  localparam B_SHIFT = B_SIGNED ? copies_of_sign(_TECHMAP_CONNMAP_B_) : 0;

  wire signed [35:0] shifted;
  multiplier _TECHMAP_REPLACE_ (
    .A(A << A_SHIFT), .B(B << B_SHIFT), .SIGNED({B_SIGNED != 0, A_SIGNED != 0}), .Y(shifted)
  );
  assign Y = shifted >>> (A_SHIFT + B_SHIFT);
endmodule
