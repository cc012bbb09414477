// Holds accesses to the bandwidth and the latency that the chip file gives `global`, or the link.
// CYCLES has 32 bits for each number of bytes, which say how long such an access takes the port.
module board_pace #(parameter LANES = 8, LATENCY = 0, parameter [32*LANES+31:0] CYCLES = 0) (
    input clk, rst,
    input [31:0] now,
    input serves,
    input [$clog2(LANES):0] size_bytes,
    output [31:0] due,  // the cycle in which a read that is served now has its answer
    output takes_write  // a write is posted, but waits while the port has a latency's work to do
);
    reg [31:0] backlog;  // in cycles
    wire [31:0] with_this = backlog + (serves ? CYCLES[32*size_bytes +: 32] : 0);

    assign due = now + with_this + LATENCY;
    assign takes_write = backlog <= LATENCY;

    always @(posedge clk) backlog <= rst || with_this == 0 ? 0 : with_this - 1;
endmodule
