// For Yosys's techmap: a signed multiplier in an ECP5's carry chains, with a row for each bit of B.
// One LUT both gates a bit of A and adds it, so this takes under half the LUTs of a tree of adders.
(* techmap_celltype = "$mul" *)
module rows_of_adders #(
  parameter A_SIGNED = 0, B_SIGNED = 0, A_WIDTH = 1, B_WIDTH = 1, Y_WIDTH = 1
) (
  input [A_WIDTH-1:0] A,
  input [B_WIDTH-1:0] B,
  output [Y_WIDTH-1:0] Y
);
  wire _TECHMAP_FAIL_ = !A_SIGNED || !B_SIGNED || B_WIDTH < 2;
  localparam BITS = (A_WIDTH + 2) / 2 * 2;  // one more than A has, in whole pairs of LUTs
  localparam [15:0] ADDS = 16'h6AAA, SUBTRACTS = 16'h95AA;  // A ^ (B & C), and its inverse

  wire [BITS-1:0] a = $signed(A);
  wire [BITS*B_WIDTH-1:0] sums;
  wire [B_WIDTH-2:0] low;
  assign sums[BITS-1:0] = B[0] ? a : 0;
  assign Y = $signed({sums[BITS*(B_WIDTH-1) +: BITS], low});

  genvar row, n;
  for (row = 1; row < B_WIDTH; row = row + 1) begin : rows
    localparam IS_SIGN = row == B_WIDTH - 1;
    localparam [15:0] INIT = IS_SIGN ? SUBTRACTS : ADDS;
    wire [BITS-1:0] above;
    wire [BITS/2:0] carries;
    assign {above, low[row-1]} = $signed(sums[BITS*(row-1) +: BITS]);
    assign carries[0] = IS_SIGN;
    for (n = 0; n < BITS; n = n + 2) begin : pairs
      CCU2C #(.INIT0(INIT), .INIT1(INIT), .INJECT1_0("NO"), .INJECT1_1("NO")) pair (
        .A0(above[n]), .B0(a[n]), .C0(B[row]), .D0(1'b1), .S0(sums[BITS*row+n]),
        .A1(above[n+1]), .B1(a[n+1]), .C1(B[row]), .D1(1'b1), .S1(sums[BITS*row+n+1]),
        .CIN(carries[n/2]), .COUT(carries[n/2+1])
      );
    end
  end
endmodule
