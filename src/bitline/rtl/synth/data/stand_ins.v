// Cells that stand in for an ECP5's hard blocks while Yosys works.

// A piece of a product that fits one multiplier. Yosys drops an unused cell only if it knows it.
(* blackbox *)
module product #(parameter A_SIGNED = 0, B_SIGNED = 0, A_WIDTH = 18, B_WIDTH = 18, Y_WIDTH = 36) (
  input [17:0] A, B,
  output [Y_WIDTH-1:0] Y
);
endmodule

// To save LUTs, ABC lets each path grow as slow as the longest, and Yosys tells it of no delay in a
// multiplier or a block RAM. These two do, in picoseconds, with some for the long wires.
(* abc9_box, blackbox *)
module multiplier(input [17:0] A, B, input [1:0] SIGNED, output [35:0] Y);
  specify
    (A *> Y) = 7000;
    (B *> Y) = 7000;
    (SIGNED *> Y) = 7000;
  endspecify
endmodule

(* abc9_box, blackbox *)
module read_delay(input A, output Y);
  specify
    (A => Y) = 7000;
  endspecify
endmodule
