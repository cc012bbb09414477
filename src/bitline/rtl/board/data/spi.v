// An SPI slave in mode 0, through which a master reads and writes the board's memory.
// Its pins are sampled with the board's clock, so `sck` may have at most an eighth of that rate.
module board_spi #(parameter WRITE = 8'h02, READ = 8'h0b, RUN = 8'h10) (
    input clk, rst,
    input cs_n, sck, mosi,
    output miso,
    output reg run,  // high for one cycle after RUN
    // The memory serves these at once, and has a read's byte two cycles later.
    output reg memory_read, memory_write,
    output reg [31:0] memory_address,
    output reg [7:0] memory_write_data,
    input [7:0] memory_read_data
);
    // Two flip-flops settle each pin, and a third finds the clock's edge.
    reg [1:0] cs_n_seen, mosi_seen;
    reg [2:0] sck_seen;
    wire rising = sck_seen[2:1] == 2'b01;

    reg [2:0] bits;
    reg [2:0] header_bytes;  // so far: the command, and four of the address
    reg [6:0] incoming;
    reg [7:0] command, outgoing, fetched;
    reg [1:0] was_read;
    wire [7:0] received = {incoming, mosi_seen[1]};

    assign miso = outgoing[7];

    always @(posedge clk) begin
        cs_n_seen <= {cs_n_seen[0], cs_n};
        mosi_seen <= {mosi_seen[0], mosi};
        sck_seen <= {sck_seen[1:0], sck};
        {run, memory_read, memory_write} <= 0;
        was_read <= {was_read[0], memory_read};
        if (was_read[1]) fetched <= memory_read_data;
        if (memory_read || memory_write) memory_address <= memory_address + 1;

        if (rst || cs_n_seen[1]) begin
            {bits, header_bytes, outgoing} <= 0;
        end else if (rising) begin
            bits <= bits + 1;
            incoming <= received[6:0];
            outgoing <= outgoing << 1;
            if (bits == 7) begin
                if (header_bytes < 5) header_bytes <= header_bytes + 1;
                if (header_bytes == 0) begin
                    command <= received;
                    run <= received == RUN;
                end else if (header_bytes < 5) begin
                    memory_address <= {memory_address[23:0], received};
                end else begin
                    memory_write <= command == WRITE;
                    memory_write_data <= received;
                    if (command == READ) outgoing <= fetched;
                end
                // A READ fetches one byte ahead, which is why a byte follows its address.
                memory_read <= command == READ && header_bytes >= 4;
            end
        end
    end
endmodule
